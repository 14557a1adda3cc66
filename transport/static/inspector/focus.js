// The keyboard must not be sent back to the top because its button has gone.

// What had the focus outside any dialog, and then each element around it.
let trail = [];

addEventListener("focusin", ({ target }) => {
  if (target.closest("dialog")) return;
  trail = [];
  for (let each = target; each.closest("#app > *"); each = each.parentElement) trail.push(each);
});
addEventListener("pointerdown", ({ target }) => target.closest("dialog, button, a") || (trail = []));

const isUsable = (element) => element.isConnected && !element.disabled && element.checkVisibility();

/** It goes to what is left around the button, so that one more Enter presses no other. */
export function keepFocus() {
  const focused = document.activeElement;
  if (!trail.length || document.querySelector("dialog") || (focused !== document.body && isUsable(focused))) return;
  const heir = [...trail, ...document.querySelectorAll("#main, #list")].find(isUsable);
  if (heir.tabIndex < 0) heir.tabIndex = -1;
  heir.focus({ preventScroll: true });
}
