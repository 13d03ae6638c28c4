// Comforts only: every form also works as plain HTML, and the server checks everything again.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const POLL_MILLISECONDS = 300;

// The server ignores a field by the same rule that hides it here.
function showWhatApplies(form) {
  for (const part of all("[data-when]", form)) {
    part.hidden = !Object.entries(JSON.parse(part.dataset.when)).every(([name, values]) => values.includes(form.elements[name].value));
  }
  for (const input of all("input[type=file]", form)) input.disabled = Boolean(input.closest("[hidden]"));
  for (const kept of all("[data-replaced-by]", form)) {
    const isReplaced = kept.dataset.replacedBy.split(" ").some(name => form.elements[`${name}.files`]?.files.length);
    if (isReplaced !== kept.disabled) Object.assign(kept, {disabled: isReplaced, checked: !isReplaced});
  }
}
// After Back, the browser fills the fields in again, but leaves their groups folded.
function unfoldWhatIsFilled(form) {
  const isFilled = field => field.type === "checkbox" ? field.checked : field.value;
  for (const group of all("details", form)) group.open ||= all("input, select", group).some(isFilled);
}
const jobForm = document.getElementById("job-form");
if (jobForm) {
  jobForm.addEventListener("change", () => showWhatApplies(jobForm));
  addEventListener("pageshow", () => setTimeout(() => { showWhatApplies(jobForm); unfoldWhatIsFilled(jobForm); }));
  showWhatApplies(jobForm);
}
// The layout that was found for one array says nothing of the next.
document.getElementById("mapping")?.addEventListener("input", ({target}) => {
  if (target.name.startsWith("source.")) target.closest("tr").querySelector("select").value = "";
});
document.querySelector("[aria-invalid]")?.focus();

for (const zone of all(".drop")) {
  zone.ondragover = event => { event.preventDefault(); zone.classList.add("over"); };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = event => {
    event.preventDefault();
    zone.classList.remove("over");
    zone.querySelector("input").files = event.dataTransfer.files;
    zone.closest("form").requestSubmit();
  };
}

// Said before the upload, which would take minutes and then lose the form.
function refusesSize(form) {
  const size = input => [...input.files].reduce((sum, file) => sum + file.size, 0);
  const inputs = all("input[type=file]", form).sort((p, q) => size(q) - size(p));
  form.querySelector(".too-large")?.remove();
  if (inputs.reduce((sum, input) => sum + size(input), 0) <= +document.body.dataset.mostBytes) return false;
  const message = {className: "error too-large", role: "alert", textContent: document.body.dataset.tooLarge};
  inputs[0].after(Object.assign(document.createElement("p"), message));
  inputs[0].focus();
  return true;
}
addEventListener("submit", event => {
  const form = event.target, button = form.querySelector("[data-busy]");
  if (button?.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm)) || refusesSize(form)) return event.preventDefault();
  if (!button || event.submitter?.name) return;  // a download leaves the page as it is
  const label = button.textContent;
  Object.assign(button, {ariaBusy: "true", textContent: button.dataset.busy});
  addEventListener("pageshow", () => Object.assign(button, {ariaBusy: null, textContent: label}), {once: true});
});

for (const button of all("[data-copy]")) {
  const label = button.textContent, source = document.getElementById(button.dataset.copy);
  button.ariaLive = "polite";
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(source.textContent).then(() => "Copied", () => "The browser refused");
    setTimeout(() => { button.textContent = label; }, 2000);
  };
}

for (const frame of all("iframe")) {
  const fit = () => {
    const page = frame.contentDocument?.documentElement;
    if (!page?.ownerDocument.body) return;
    Object.assign(page.ownerDocument.body.style, {maxWidth: "none", padding: "20px 18px"});
    for (const link of all("a[href*='.html']", page)) link.target = "_blank";
    new ResizeObserver(() => { frame.style.height = `${page.offsetHeight + 1}px`; }).observe(page);
  };
  frame.addEventListener("load", fit);
  if (frame.contentDocument?.URL !== "about:blank") fit();
}

// Changes only the nodes that differ, so that the focus and the spinner are left alone.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.cloneNode().isEqualNode(fresh.cloneNode()) || old.childNodes.length !== fresh.childNodes.length) return old.replaceWith(fresh);
  const children = [...fresh.childNodes];
  [...old.childNodes].forEach((child, k) => update(child, children[k]));
}
async function poll() {
  const live = document.querySelector("[data-live]");
  if (!live) return;
  const response = await fetch(location.href).catch(() => null);
  document.getElementById("offline").hidden = Boolean(response) && response.status !== 403;
  if (response?.ok) {
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(live.id);
    const focused = document.activeElement.id;
    if ("reload" in live.dataset && !("live" in fresh.dataset)) return location.reload();
    if (fresh) update(live, fresh);
    if (focused) document.getElementById(focused)?.focus({preventScroll: true});
  }
  setTimeout(poll, POLL_MILLISECONDS);
}
setTimeout(poll, POLL_MILLISECONDS);
