// Sorts and filters the table of cases.

const table = document.getElementById("cases");
const getElement = (id) => document.getElementById(id);
const pageSize = Number(table.dataset.step);
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
let rows = [...table.tBodies[0].rows];
let visibleCount = pageSize;

/** Returns the text of a row's input, verdict, decision and flag titles. The flags' messages are left out. */
function getSearchText(row) {
  const [input, verdict, flags] = [...row.cells].slice(1);
  const nodes = [input, ...verdict.childNodes, flags.querySelector("summary") ?? flags];
  return nodes.map((node) => node.textContent).join(" ");
}

/** Returns a pattern for `query` that does not match inside a word, so that "normal" does not find "abnormal". */
function compileQuery(query) {
  const wordStart = /^\p{L}/u.test(query) ? "(?<!\\p{L})" : "";
  return new RegExp(wordStart + query.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "iu");
}

function updateRows() {
  const [query, verdict, flag] = ["search", "verdict", "flag"].map((id) => getElement(id).value.trim());
  const pattern = compileQuery(query);
  const matchingRows = rows.filter(
    (row) =>
      (!verdict || row.dataset.verdict === verdict) &&
      (!flag || row.dataset.flags.split(" ").some((code) => code && [code, "*"].includes(flag))) &&
      (!query || pattern.test(getSearchText(row))),
  );
  const visibleRows = matchingRows.slice(0, visibleCount);
  for (const row of visibleRows) row.hidden = false;
  table.tBodies[0].replaceChildren(...visibleRows);
  getElement("count").value = `${visibleRows.length} of ${matchingRows.length} shown`;
  getElement("more").hidden = visibleRows.length === matchingRows.length;
}

/** Sorts by the column of `heading`. Empty values come last in both directions. */
function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const cell of heading.parentNode.cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  rows.sort((...pair) => {
    const [first, second] = pair.map((row) => row.cells[heading.cellIndex]);
    if (!("value" in first.dataset)) return sign * compareText(first.textContent, second.textContent);
    return !first.dataset.value - !second.dataset.value || sign * (first.dataset.value - second.dataset.value);
  });
  visibleCount = pageSize;
  updateRows();
}

table.tHead.addEventListener("click", ({ target }) => target.matches("button") && sortBy(target.closest("th")));
getElement("filters").addEventListener("submit", (event) => event.preventDefault());
getElement("filters").addEventListener("input", () => {
  visibleCount = pageSize;
  updateRows();
});
getElement("more").addEventListener("click", () => {
  visibleCount += pageSize;
  updateRows();
});
// On back navigation, the browser restores the filters' values after this script has run.
window.addEventListener("pageshow", updateRows);
updateRows();
