// Refreshes the page's content every three seconds, unless the reader has selected some text.
let freshAt = Date.now();
async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const reply = await fetch(location.href, {signal: AbortSignal.timeout(10000)});
    if (reply.redirected) return location.reload();
    if (!reply.ok) throw new Error(reply.statusText);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
    const main = document.querySelector("main");
    const following = main.querySelector("pre.log") && innerHeight + scrollY >= document.body.scrollHeight - 4;
    if (getSelection().isCollapsed && main.innerHTML !== fresh.innerHTML) {
      const focused = document.activeElement.getAttribute("href");
      main.replaceWith(fresh);
      [...fresh.querySelectorAll("a")].find(a => a.getAttribute("href") === focused)?.focus({preventScroll: true});
      if (following) scrollTo(0, document.body.scrollHeight);
    }
    freshAt = Date.now();
    stale.hidden = true;
  } catch {
    stale.textContent = `The master is out of reach. This is ${Math.round((Date.now() - freshAt) / 1000)} s old.`;
    stale.hidden = false;
  }
}
if (document.querySelector("pre.log")) scrollTo(0, document.body.scrollHeight);
(function again() {
  setTimeout(async () => { if (!document.hidden) await refresh(); again(); }, 3000);
})();
