const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const element = (tag, text) => Object.assign(document.createElement(tag), {textContent: text});
const textOf = address => new TextDecoder().decode(Uint8Array.from(atob(address.split(",")[1]), c => c.charCodeAt(0)));
const origins = JSON.parse(document.getElementById("origins").textContent);

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], column = heading.cellIndex;
  const first = column === 0 ? "ascending" : "descending", last = column === 0 ? "descending" : "ascending";
  const order = heading.getAttribute("aria-sort") === first ? last : first, sign = order === "ascending" ? 1 : -1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  body.append(...[...body.rows].sort((a, b) => {
    const [x, y] = [a.cells[column], b.cells[column]];
    if (column === 0) return sign * x.textContent.localeCompare(y.textContent, "en", {numeric: true});
    // An empty cell is not a zero, and goes last either way.
    if (!x.dataset.value || !y.dataset.value) return !x.dataset.value - !y.dataset.value;
    // Nor can a number that is not to be trusted lead, as on the cards.
    return x.matches(".flagged") - y.matches(".flagged") || sign * (x.dataset.value - y.dataset.value);
  }));
}

function showOrigin(cell) {
  const dialog = document.getElementById("origin"), {commands, ...facts} = origins.cells[cell.dataset.origin];
  const column = cell.closest("table").tHead.lastElementChild.cells[cell.cellIndex].dataset.name;
  const dagger = cell.querySelector(".dagger"), value = dialog.querySelector("p");
  dialog.querySelector("h3").textContent = `${cell.parentNode.cells[0].textContent}; ${column}`;
  value.textContent = [cell.firstChild.textContent, cell.title, cell.closest(".table").dataset.title].filter(Boolean).join(" · ");
  if (dagger) value.append(" · ", Object.assign(element("a", `${dagger.textContent} Why it is flagged`), {href: dagger.hash, onclick: () => dialog.close()}));
  dialog.querySelector("dl").replaceChildren(...Object.entries(facts).flatMap(
    ([name, lines]) => [element("dt", name), ...lines.map(line => element("dd", origins.lines[line]))]));
  dialog.querySelector("pre").replaceChildren(...commands.map(line => element("code", origins.lines[line] + "\n")));
  dialog.showModal();
}

// A table is one stop for the Tab key, and the arrows move within it.
function makeSelectable(table) {
  const cells = all("tbody td", table);
  for (const each of [...cells, ...all(".dagger", table)]) each.tabIndex = -1;
  cells[0].tabIndex = 0;
  table.parentNode.removeAttribute("tabindex");
  table.addEventListener("click", ({target}) => {
    const cell = target.closest("td[data-origin]");
    if (cell && !target.closest("a")) showOrigin(cell);
  });
  table.tBodies[0].addEventListener("keydown", event => {
    const cell = event.target.closest("td"), row = cell.parentNode;
    const next = {
      ArrowLeft: cell.previousElementSibling,
      ArrowRight: cell.nextElementSibling,
      ArrowUp: row.previousElementSibling?.cells[cell.cellIndex],
      ArrowDown: row.nextElementSibling?.cells[cell.cellIndex],
    }[event.key];
    if (next?.tagName === "TD") {
      [cell.tabIndex, next.tabIndex] = [-1, 0];
      next.focus();
    } else if (event.key === "Enter" && cell.dataset.origin) showOrigin(cell);
    else return;
    event.preventDefault();
  });
}

// Many systems hide scroll bars, and a table that is cut off would look complete.
function sayWhatIsOutOfView(box) {
  const note = Object.assign(element("p", ""), {className: "note more"});
  box.after(note);
  new ResizeObserver(() => {
    const rows = box.scrollHeight > box.clientHeight + 1 && `all ${all("tbody tr", box).length} rows`;
    const hidden = [rows, box.scrollWidth > box.clientWidth + 1 && "more columns"].filter(Boolean);
    note.textContent = hidden.length ? `Scroll the table for ${hidden.join(" and ")}.` : "";
  }).observe(box);
}

function enlarge({src, alt}) {
  const dialog = document.getElementById("enlarged");
  Object.assign(dialog.querySelector("img"), {src, alt});
  dialog.showModal();
}

for (const heading of all(".sortable thead th")) heading.addEventListener("click", () => sortBy(heading));
all(".table .scroll").forEach(sayWhatIsOutOfView);
if (origins.cells.length) all("table").forEach(makeSelectable);
for (const each of all(origins.cells.length ? "[hidden]" : "[hidden]:not(.hint)")) each.hidden = false;
for (const button of all(".copy")) {
  button.addEventListener("click", () => navigator.clipboard.writeText(textOf(button.parentNode.querySelector("a").href)).then(
    () => button.textContent = "Copied", () => button.textContent = "Not allowed here; download it"));
}
for (const figure of all("figure")) {
  const image = figure.querySelector("img"), light = textOf(image.src).replace(/<style>@media.*<\/style>/, "");
  figure.querySelector(".svg").href = "data:image/svg+xml," + encodeURIComponent(light);
  for (const each of [image, figure.querySelector(".enlarge")]) each.addEventListener("click", () => enlarge(image));
}
// For browsers whose style sheets cannot open them.
addEventListener("beforeprint", () => {
  const closed = all("details:not([open])");
  for (const each of closed) each.open = true;
  addEventListener("afterprint", () => closed.forEach(each => each.open = false), {once: true});
});
