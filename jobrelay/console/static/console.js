// Every page works without this. It adds live refresh, copy buttons, confirmations and the "/" shortcut.

const REFRESH_MS = 3000;
const SUBMIT_GAP_MS = 10000;
let submittedAt = -Infinity;
const all = (selector) => [...document.querySelectorAll(selector)];

async function fetchPage(url) {
  const response = await fetch(url, { headers: { "x-refresh": "1" }, signal: AbortSignal.timeout(30000) });
  if (response.redirected) location.reload(); // The session has ended.
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.querySelector("[role=alert]")?.textContent ?? response.statusText);
  return page;
}

function takeContent(region, page) {
  const fresh = page.getElementById(region.id);
  if (fresh && fresh.innerHTML !== region.innerHTML) region.replaceChildren(...fresh.childNodes);
}

// Whether a refresh would take something out of the reader's hands.
function isInUse() {
  return (
    document.querySelector("[data-live] :is(input:checked, :focus-visible, :active), details[open]") ||
    !getSelection().isCollapsed ||
    all("pre").some((text) => text.scrollTop > 0) ||
    all("video, audio").some((player) => !player.paused)
  );
}

// These parts ask Kafka or a provider, so they come after the page.
async function loadSlowParts(selector = "[data-load]") {
  for (const region of all(selector)) {
    try {
      takeContent(region, await fetchPage(region.dataset.load));
    } catch (error) {
      const banner = Object.assign(document.createElement("p"), { className: "banner bad" });
      banner.textContent = `${region.dataset.name} cannot be read. ${error.message}`;
      region.replaceChildren(banner);
    }
  }
}

function showSelection() {
  const button = document.getElementById("retry-selected");
  const chosen = all("input[name=job]:checked").length;
  if (button) Object.assign(button, { disabled: !chosen, textContent: `Retry ${chosen || ""} selected…` });
}

async function keepFresh(light) {
  const show = (textContent, tone) => Object.assign(light, { textContent, className: `live ${tone}`, hidden: false });
  const entries = () => all(".timeline li").length;
  show("Live", "good");
  for (let isLive = true, tookMs = 0; isLive; ) {
    // A ledger that answers slowly is asked less often.
    await new Promise((wake) => setTimeout(wake, Math.max(REFRESH_MS, 5 * tookMs)));
    if (document.hidden) continue;
    try {
      const began = performance.now();
      const page = isInUse() ? null : await fetchPage(location.href);
      tookMs = performance.now() - began;
      if (!page || isInUse()) {
        show("Holding still", "");
        continue;
      }
      const before = entries();
      all("[data-live]").forEach((region) => takeContent(region, page));
      showSelection();
      show("Live", "good");
      isLive = page.getElementById("live") !== null;
      // Kafka is read again only when the job's story has grown.
      await loadSlowParts(entries() === before ? "#logs" : undefined);
    } catch {
      show("Out of date: no answer", "bad");
    }
  }
  light.hidden = true;
}

async function copy(button) {
  const source = button.previousElementSibling;
  // Without https there is no clipboard, so select the text instead.
  if (!navigator.clipboard) return getSelection().selectAllChildren(source);
  await navigator.clipboard.writeText(source.textContent);
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), 1000);
}

addEventListener("click", ({ target }) => target.matches(".copy") && copy(target));
addEventListener("change", showSelection);
addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  // A double click would send the form twice, and show only the answer to the second.
  const isRepeat = performance.now() - submittedAt < SUBMIT_GAP_MS;
  if (event.target.method !== "post") return;
  if (isRepeat || (question && !confirm(question))) event.preventDefault();
  else submittedAt = performance.now();
});
addEventListener("pageshow", ({ persisted }) => persisted && location.reload()); // Its buttons may be out of date.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name); // For a short URL.
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  document.querySelector("[type=search]")?.select();
});

showSelection();
loadSlowParts();
all("#live").forEach(keepFresh);
