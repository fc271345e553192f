// Keeps a page current without reloading it, so that what is being typed stays, and carries on a long search.

const POLL_MS = 2000;
const PAGE_ROWS = 100;
const follow = document.getElementById("follow");

async function fetchText(address) {
  const reply = await fetch(address).catch(() => Promise.reject(new Error("the viewer does not answer")));
  const text = await reply.text();
  if (!reply.ok) throw new Error(parse(text).getElementById("reason").textContent);
  return text;
}

const parse = (text) => new DOMParser().parseFromString(text, "text/html");
const fetchPage = async (address) => parse(await fetchText(address));

function showFault(text) {
  Object.assign(document.getElementById("fault"), { textContent: text, hidden: !text });
}

async function refresh() {
  if ((await fetchText("/stamp")) === document.body.dataset.stamp) return;
  const page = await fetchPage(location.href);
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    for (const details of region.querySelectorAll("details[id]")) {
      page.getElementById(details.id)?.toggleAttribute("open", details.open);
    }
    if (fresh.innerHTML === region.innerHTML) continue;
    const scrolled = [...region.querySelectorAll(".scrolls[id]")].map((each) => [each.id, each.scrollTop]);
    region.replaceChildren(...fresh.childNodes);
    for (const [id, top] of scrolled) document.getElementById(id)?.scrollTo({ top });
  }
  for (const select of document.querySelectorAll("select")) {
    const known = new Set([...select.options].map((option) => option.value));
    const offered = [...page.getElementsByName(select.name)[0].options];
    select.append(...offered.filter((option) => !known.has(option.value)));
  }
  document.body.dataset.stamp = page.body.dataset.stamp;
  document.dispatchEvent(new Event("refreshed"));
}

async function poll() {
  const isSelecting = !getSelection().isCollapsed;
  if (follow.checked && !document.hidden && !isSelecting) {
    await refresh().then(() => showFault(""), (error) => showFault(`Out of date: ${error.message}`));
  }
  setTimeout(poll, POLL_MS);
}

async function searchOn() {
  const rows = document.querySelector("#rollouts tbody");
  let older;
  while ((older = document.querySelector("#older[data-continues]")) && rows.children.length < PAGE_ROWS) {
    const page = await fetchPage(older.href);
    rows.append(...page.querySelectorAll("#rollouts tbody tr"));
    document.getElementById("unsearched").hidden &&= page.getElementById("unsearched").hidden;
    document.getElementById("end").replaceWith(page.getElementById("end"));
  }
}

if (follow) setTimeout(poll, POLL_MS);
searchOn().catch((error) => showFault(`The search has stopped: ${error.message}`));
