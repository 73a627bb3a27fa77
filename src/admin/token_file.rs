//! The file that holds a generated admin token.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::config::{decode_secret, get_state_directory};

/// Where a generated token is stored, and where the command line looks for it.
pub fn get_default_path() -> Option<PathBuf> {
    Some(get_state_directory()?.join("admin-token"))
}

pub fn read_token(file: &Path) -> io::Result<String> {
    decode_secret(fs::read(file)?).map_err(io::Error::other)
}

/// Returns `None` if the file cannot be written. The admin API then refuses every request.
pub(super) fn load_or_generate_token() -> Option<String> {
    let file = get_default_path().ok_or_else(|| io::Error::other("there is no home directory"));
    let token = file.and_then(|file| {
        let token =
            read_token(&file).or_else(|_| create_token_file(&file).and_then(|()| read_token(&file)))?;
        tracing::info!(file = %file.display(), "the admin token is in a file");
        Ok(token)
    });
    let message = "the admin API is disabled, because the token file cannot be written; set SESSIONGATE_ADMIN_TOKEN or admin.token_file";
    token.inspect_err(|error| tracing::warn!(cause = error.to_string(), "{message}")).ok()
}

/// Creates the file atomically. If two processes race, the first one wins.
fn create_token_file(file: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file))?;
    let temporary_file = file.with_extension(format!("{:x}", rand::random::<u64>()));
    let mut writer = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary_file)?;
    let linked = writeln!(writer, "{}", hex::encode(rand::random::<[u8; 32]>()))
        .and_then(|()| fs::hard_link(&temporary_file, file));
    fs::remove_file(temporary_file)?;
    linked.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
