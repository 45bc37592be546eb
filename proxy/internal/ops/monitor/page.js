"use strict";

// Replaces the status with the relay's newest, and says so when there is none.
const interval = 5000;
const patience = 10000;

async function refresh() {
  const response = await fetch(location.pathname, { signal: AbortSignal.timeout(patience) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const status = page.querySelector("main");
  if (!response.ok || !status) {
    throw new Error(`the answer was ${response.status}`);
  }
  document.title = page.title;
  // Text that is being copied stays where it is.
  if (getSelection().isCollapsed) {
    document.querySelector("main").replaceWith(status);
  }
}

async function tick() {
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(tick, interval);
}

setTimeout(tick, interval);
