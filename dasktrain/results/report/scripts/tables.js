// Sortable tables. A column has a `name`, and a function `value` that gives a row's value for
// sorting. Optional functions give what the cell displays instead: `text`, or with elements `show`.

const ROWS_AT_ONCE = 100;
const LONG_TEXT = 40;
const collator = new Intl.Collator("en", { numeric: true });

// Missing values and NaN come last in both directions. The infinities arrive as text.
function ordering(column, sign) {
  const sortable = (value) => (/^-?Infinity$/.test(value) ? Number(value) : value);
  const kind = (value) =>
    value == null ? 3 : value === "NaN" ? 2 : typeof value === "number" ? 0 : 1;
  return (one, other) => {
    const [a, b] = [sortable(column.value(one)), sortable(column.value(other))];
    return kind(a) - kind(b) || sign * (kind(a) ? collator.compare(a, b) : (a > b) - (a < b));
  };
}

function shownIn(column, row) {
  const value = column.value(row);
  const show = column.show ?? column.text;
  return value != null && show ? show(row) : figure(value);
}

// Rows are made as the reader scrolls to them, so that thousands cost no more than a hundred.
// `allRows` decide the columns, which therefore stay while a filter changes `rows`.
const table = (allColumns, rows, kind = "", allRows = rows) =>
  within(`table ${kind}`, () => {
    const columns = allColumns.filter((each) => allRows.some((row) => each.value(row) != null));
    const classes = columns.map((column) => {
      const isNumeric = allRows.some((row) => typeof column.value(row) === "number");
      return `${isNumeric && !column.left ? "number" : ""} ${column.className ?? ""}`;
    });
    const [sortKey, rowsKey] = [keyHere("sort"), keyHere("rows")];
    const [sortName, isDescending] = view.get(sortKey, []);
    const sortColumn = columns.find((column) => column.name === sortName);
    const sorted = sortColumn ? rows.toSorted(ordering(sortColumn, isDescending ? -1 : 1)) : rows;
    const shown = sorted.slice(0, view.get(rowsKey, ROWS_AT_ONCE));

    function cell(row, column, i) {
      const value = column.value(row);
      // Long texts wrap, since they may differ only in their ends.
      const wraps = typeof value === "string" && value.length > LONG_TEXT;
      const className = `${classes[i]} ${wraps ? "long" : ""}`;
      return element("td", { className, title: value ?? "" }, shownIn(column, row));
    }
    const headings = columns.map((column, i) => {
      function onclick() {
        holder.scrollTop = 0;
        view.note(rowsKey, ROWS_AT_ONCE);
        const descending = column === sortColumn ? !isDescending : Boolean(column.descending);
        view.set(sortKey, [column.name, descending], { affectsPlots: false });
      }
      const ariaSort = column === sortColumn ? (isDescending ? "descending" : "ascending") : null;
      const properties = { className: classes[i], title: column.name, onclick, ariaSort };
      return element("th", properties, element("button", {}, column.name));
    });
    function extend({ scrollHeight, scrollTop, clientHeight }) {
      if (shown.length === rows.length || scrollHeight - scrollTop >= 2 * clientHeight) return;
      view.set(rowsKey, shown.length + ROWS_AT_ONCE, { affectsPlots: false });
    }
    const head = element("thead", {}, element("tr", {}, headings));
    const body = shown.map((row) =>
      element(
        "tr",
        {},
        columns.map((c, i) => cell(row, c, i)),
      ),
    );
    const holder = element(
      "div",
      { className: `scroll ${kind}`, ...keepingScroll(keyHere("scroll"), extend) },
      element("table", {}, head, element("tbody", {}, body)),
    );
    return holder;
  });
