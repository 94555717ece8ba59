const fetchPage = async (url, method) => {
  const response = await fetch(url, { method });
  return [response.ok, new DOMParser().parseFromString(await response.text(), "text/html")];
};

// The second half of a double click must not press whatever has appeared under the pointer.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button, .button")) event.preventDefault();
}, true);

// After Back, a form must show the values that its page was made with.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.forms) form.reset();
});

// Replaces the parts of an event's page that have changed, and nothing that is being typed or copied.
async function refresh(url) {
  const [ok, page] = await fetchPage(url, "GET");
  if (!ok) return;
  for (const part of document.querySelectorAll("[data-part]")) {
    const fresh = page.getElementById(part.id), focused = document.activeElement.id;
    const isSelected = !getSelection().isCollapsed && part.contains(getSelection().anchorNode);
    if (!fresh || fresh.outerHTML === part.outerHTML || isSelected) continue;
    part.replaceWith(fresh);
    if (focused) document.getElementById(focused)?.focus();
  }
}
(async () => {
  for (let live; (live = document.querySelector("[data-live]")); ) {
    await new Promise((resume) => setTimeout(resume, 1000));
    if (!document.hidden) await refresh(live.dataset.live).catch(() => {});
  }
})();

// Carries on with a count or a bulk action, for which the server does a part in each request.
(async () => {
  for (let part; (part = document.querySelector("[data-next]")); ) {
    const failed = () => [false];
    const [ok, page] = await fetchPage(part.dataset.next, part.dataset.method).catch(failed);
    if (!ok) return part.classList.add("stopped");
    part.replaceWith(page.getElementById(part.id));
  }
})();
