"use strict";
const body = document.querySelector("tbody");
if (body) {
  const [controls, name, status, shown, all] =
    ["controls", "name", "status", "shown", "all"].map(id => document.getElementById(id));
  const heads = [...document.querySelectorAll("th")];
  const original = [...body.rows];
  const natural = new Intl.Collator("en", { numeric: true }).compare;
  const number = count => count.toLocaleString("en");
  let rows = original;
  let limit = 600; // laying out thousands of rows on every key press would lag

  const show = () => {
    const text = name.value.trim().toLowerCase();
    const matching = rows.filter(({ cells }) =>
      cells[0].textContent.toLowerCase().includes(text) && (!status.value || cells[1].textContent === status.value));
    body.replaceChildren(); // moving rows one by one inside a long table is slow
    const fragment = new DocumentFragment();
    for (const row of matching.slice(0, limit)) fragment.append(row);
    body.append(fragment);
    shown.value = `${number(Math.min(matching.length, limit))} of ${number(rows.length)}`;
    all.textContent = `show all ${number(matching.length)}`;
    all.hidden = matching.length <= limit;
  };

  const sorted = (column, sign) => {
    const key = row => column ? row.cells[column].dataset.key : row.cells[0].textContent;
    // What was not measured goes last in either direction.
    const compare = column ? (a, b) => (a === "") - (b === "") || sign * (a - b) || 0 : (a, b) => sign * natural(a, b);
    return original.map(row => [key(row), row]).sort((a, b) => compare(a[0], b[0])).map(pair => pair[1]);
  };

  // A third click gives the model's own order back.
  heads.forEach((head, column) => head.addEventListener("click", () => {
    const order = { null: "ascending", ascending: "descending" }[head.getAttribute("aria-sort")];
    for (const other of heads) other.removeAttribute("aria-sort");
    if (order) head.setAttribute("aria-sort", order);
    rows = order ? sorted(column, order === "ascending" ? 1 : -1) : original;
    show();
  }));
  name.addEventListener("input", show);
  status.addEventListener("change", show);
  all.addEventListener("click", () => {
    limit = Infinity;
    show();
  });
  controls.hidden = false;
  show();
}
