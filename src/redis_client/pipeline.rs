//! Encodes a batch of requests as one pipeline, and maps the replies back to the requests.

use std::sync::LazyLock;

use redis::{Cmd, Value};

use super::command::{Request, parse_reply};
use super::connection::EncodedCommands;
use super::error::ClientResult;
use super::script_batch::ScriptBatch;
use crate::clock::Millis;

static TIME: LazyLock<Cmd> = LazyLock::new(|| redis::cmd("TIME"));
static MULTI: LazyLock<Cmd> = LazyLock::new(|| redis::cmd("MULTI"));
static ASKING: LazyLock<Cmd> = LazyLock::new(|| redis::cmd("ASKING"));

#[derive(Default)]
pub struct Pipeline {
    pub commands: EncodedCommands,
    starts_with_time: bool,
    call_count: usize,
    /// By index in `commands`, for each command whose reply is used.
    reply_targets: Vec<(usize, ReplyTarget)>,
}

enum ReplyTarget {
    Call(usize),
    /// `EXEC` does not say why it aborted, so the call gets the first error from `multi_index` on.
    Transaction {
        call_index: usize,
        multi_index: usize,
    },
    ScriptBatch(ScriptBatch),
}

impl Pipeline {
    /// Keeps the order of `requests`.
    pub fn new(requests: impl Iterator<Item = Request>, starts_with_time: bool) -> Self {
        let (mut pipeline, mut script_batch) =
            (Self { starts_with_time, ..Self::default() }, None::<ScriptBatch>);
        if starts_with_time {
            pipeline.commands.push(&TIME);
        }
        for (call_index, Request { command, queued_commands, is_ask_redirect, batch_keys, is_mergeable }) in
            requests.enumerate()
        {
            pipeline.call_count += 1;
            let is_mergeable = is_mergeable && !is_ask_redirect;
            let can_join = |batch: &ScriptBatch| {
                is_mergeable && batch_keys.is_some_and(|keys| batch.can_add(&command, keys))
            };
            pipeline.push_script_batch(script_batch.take_if(|batch| !can_join(batch)));
            if is_ask_redirect {
                pipeline.commands.push(&ASKING);
            }
            match batch_keys {
                Some(keys) => script_batch.get_or_insert_default().add_call(command, keys, call_index),
                None if queued_commands.is_empty() => {
                    pipeline.push_command(&command, ReplyTarget::Call(call_index))
                }
                None => {
                    let multi_index = pipeline.commands.len();
                    [&*MULTI]
                        .into_iter()
                        .chain(&queued_commands)
                        .for_each(|command| pipeline.commands.push(command));
                    pipeline.push_command(&command, ReplyTarget::Transaction { call_index, multi_index });
                }
            }
            pipeline.push_script_batch(script_batch.take_if(|_| !is_mergeable));
        }
        pipeline.push_script_batch(script_batch);
        pipeline
    }

    fn push_script_batch(&mut self, batch: Option<ScriptBatch>) {
        if let Some(batch) = batch {
            self.push_command(&batch.build_command(), ReplyTarget::ScriptBatch(batch));
        }
    }

    fn push_command(&mut self, command: &Cmd, target: ReplyTarget) {
        self.reply_targets.push((self.commands.len(), target));
        self.commands.push(command);
    }

    /// Takes one reply per command. Returns Redis's clock and one value per request.
    pub fn demultiplex_replies(self, mut replies: Vec<Value>) -> ClientResult<(Millis, Vec<Value>)> {
        let mut take_reply = |index: usize| std::mem::take(&mut replies[index]);
        let (seconds, micros): (u64, u64) =
            if self.starts_with_time { parse_reply("TIME", take_reply(0))? } else { (0, 0) };
        let mut values = vec![Value::Nil; self.call_count];
        for (index, target) in self.reply_targets {
            match target {
                ReplyTarget::Call(call_index) => values[call_index] = take_reply(index),
                ReplyTarget::Transaction { call_index, multi_index } => {
                    let error = (multi_index..index)
                        .map(&mut take_reply)
                        .find(|reply| matches!(reply, Value::ServerError(_)));
                    values[call_index] = error.unwrap_or_else(|| take_reply(index));
                }
                ReplyTarget::ScriptBatch(batch) => batch.split_reply(take_reply(index), &mut values),
            }
        }
        Ok((seconds * 1000 + micros / 1000, values))
    }
}
