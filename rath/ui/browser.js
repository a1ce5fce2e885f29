// What the chat needs of the browser that Streamlit has no command for. browser.py mounts it.
// Streamlit calls this again whenever the data or the theme changes, so each order has an id.

const obeyed = new Set();
const chats = new Map();
let lastInput = -Infinity;

for (const type of ["click", "keydown"]) {
  const note = (event) => {
    if (type === "click" || event.key === "Enter") lastInput = performance.now();
  };
  addEventListener(type, note, true);
}

function once(id, work) {
  if (!obeyed.has(id)) {
    obeyed.add(id);
    work();
  }
}

function save({ name, base64 }) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// The turn's elements arrive one by one, so it is scrolled to until they have had time to.
function reveal(key) {
  const scroll = () => document.querySelector(`.st-key-${key}`)?.scrollIntoView({ block: "end" });
  for (const delay of [0, 150, 400]) setTimeout(scroll, delay);
}

// Uploads are kept in the server's session. Streamlit would send the message without them.
function dropUploads(input) {
  const chips = document.querySelectorAll(`.st-key-${input} [data-testid=stFileChipDeleteBtn] button`);
  chips.forEach((chip) => chip.click());
  return chips.length > 0;
}

export default function ({ data, setTriggerValue }) {
  if (data.redraw) {
    // A redraw would cut short the script run that a click has just begun. It is asked for again.
    if (performance.now() - lastInput > 500) chats.get(data.chat)?.trigger("redraw", true);
    return;
  }
  const before = chats.get(data.chat);
  chats.set(data.chat, { session: data.session, trigger: setTriggerValue });
  if (before && before.session !== data.session && dropUploads(data.input)) {
    setTriggerValue("lost", true);
  }
  if (data.scroll) once(data.scroll.id, () => reveal(data.scroll.key));
  if (data.download) once(data.download.id, () => save(data.download));
}
