// Buttons and table rows whose action always applies to the target that the operator saw.

/** How long a button ignores clicks after it appears, moves or changes its meaning. */
const SUSPEND_MILLIS = 500;
const buttonStates = new WeakMap();

// A held Enter key would otherwise click the focused button at every repeat.
addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault(), true);

function updateButton(button, changes) {
  const state = Object.assign(buttonStates.get(button), changes);
  // Unlike `disabled`, this keeps the keyboard focus.
  button.ariaDisabled = String(state.isSuspended || state.isBusy);
}

/**
 * Ignores clicks on `button` for SUSPEND_MILLIS, and the end of any press that begins before then.
 * @param {HTMLButtonElement} button
 */
export function suspendButton(button) {
  clearTimeout(buttonStates.get(button).timer);
  const timer = setTimeout(() => updateButton(button, { isSuspended: false }), SUSPEND_MILLIS);
  updateButton(button, { timer, isSuspended: true, isPressStale: button.matches(":active") });
}

/**
 * Runs `action` once for each deliberate click. `action` is not run again until it has finished.
 * @param {HTMLButtonElement} button
 * @param {() => Promise<void>} action
 * @param {() => void} onStaleClick called instead, if the button was suspended during the click
 */
export function guardButton(button, action, onStaleClick) {
  const state = { isSuspended: false, isBusy: false, isPressStale: false };
  buttonStates.set(button, state);
  button.onpointerdown = button.onkeydown = (event) => {
    if (!event.repeat) state.isPressStale = state.isSuspended || state.isBusy;
  };
  button.onclick = async (event) => {
    const isStale = state.isSuspended || state.isPressStale;
    state.isPressStale = false;
    if (event.detail > 1 || state.isBusy) return;
    if (isStale) return onStaleClick();
    updateButton(button, { isBusy: true });
    await action().finally(() => updateButton(button, { isBusy: false }));
  };
}

/**
 * @typedef {object} Row
 * @property {string} key identifies the target across refreshes
 * @property {string} title names the button's action and its target
 * @property {HTMLTableCellElement[]} cells
 * @property {string} label
 * @property {() => Promise<unknown>} action
 * @property {boolean} [isDestructive] whether `action` ends the target
 * @property {boolean} [isDisabled]
 */

/** Tables with one button in each row. */
export class ActionTables {
  #bodies;
  #runAction;
  #onStaleClick;
  /** @type {WeakMap<HTMLTableRowElement, Row>} */
  #rows = new WeakMap();

  /**
   * @param {HTMLTableSectionElement[]} bodies in document order
   * @param {(title: string, action: () => Promise<unknown>) => Promise<void>} runAction
   * @param {() => void} onStaleClick
   */
  constructor(bodies, runAction, onStaleClick) {
    [this.#bodies, this.#runAction, this.#onStaleClick] = [bodies, runAction, onStaleClick];
  }

  /**
   * Updates the rows of `body` in place. Rows are added, removed or reordered only while neither
   * `body` nor a table below it is in use, or if `isForced`.
   * @param {HTMLTableSectionElement} body
   * @param {Row[]} rows
   * @param {boolean} isForced
   */
  renderRows(body, rows, isForced = false) {
    const isInUse = (other) => other.querySelector("tr:hover, button:active, button:focus-visible");
    const isPaused = !isForced && this.#bodies.slice(this.#bodies.indexOf(body)).some(isInUse);
    const existing = new Map([...body.rows].map((element) => [this.#rows.get(element).key, element]));
    this.changeLayout(() => {
      const elements = rows.map((row) => this.#updateRow(existing.get(row.key) ?? this.#createRow(), row));
      const isOutdated = elements.length !== existing.size || elements.some((element, index) => element !== body.rows[index]);
      if (isOutdated && !isPaused) body.replaceChildren(...elements);
      body.closest("section").classList.toggle("paused", isOutdated && isPaused);
    });
  }

  /**
   * Runs `change`, and suspends each button that it adds or moves in the viewport.
   * @param {() => void} change
   */
  changeLayout(change) {
    const listButtons = () => this.#bodies.flatMap((body) => [...body.querySelectorAll("button")]);
    const getOffset = (button) => button.getBoundingClientRect().top;
    const offsets = new Map(listButtons().map((button) => [button, getOffset(button)]));
    change();
    listButtons().filter((button) => offsets.get(button) !== getOffset(button)).forEach(suspendButton);
  }

  #createRow() {
    const element = document.createElement("tr");
    const button = element.insertCell().appendChild(document.createElement("button"));
    const runRowAction = () => {
      const { title, action, isDestructive } = this.#rows.get(element);
      return this.#runAction(title, async () => {
        await action();
        element.classList.toggle("ended", Boolean(isDestructive));
        button.disabled ||= Boolean(isDestructive);
      });
    };
    guardButton(button, runRowAction, this.#onStaleClick);
    return element;
  }

  #updateRow(element, row) {
    const button = element.querySelector("button");
    if (button.title !== row.title) {
      Object.assign(button, { title: row.title, textContent: row.label, className: row.isDestructive ? "danger" : "" });
      suspendButton(button);
    }
    button.disabled = row.isDisabled || element.classList.contains("ended");
    // The button's cell is never replaced, which would cancel a press and drop the focus.
    row.cells.forEach((cell, index) => {
      const current = element.cells[index];
      if (current === button.parentElement) current.before(cell);
      else if (!current.isEqualNode(cell)) current.replaceWith(cell);
    });
    this.#rows.set(element, row);
    return element;
  }
}
