// Tables of named values with bars: of inputs, channels, groups, features and classes.

const ROWS_LISTED = 12, MAX_BARS = 24;

// All in their order, or the largest if there are too many.
const listed = (values, most) => (values.length <= most ? [...values.keys()] : strongest(values, most));

// `point` is called with the row that is hovered or focused, and `choose` with one that is clicked.
// The result shows other values in the same rows, and nothing moves.
function addTable(parent, { id, caption, values, rows, name, errors, point, choose, count = values.length }) {
  const table = add(parent, "table", { id });
  const cut = rows.length < count ? `, largest ${rows.length} of ${count.toLocaleString("en")}` : "";
  const heading = add(table, "caption"), body = add(table, "tbody");
  const cells = rows.map((i, place) => {
    const row = add(body, "tr"), text = name(i, place);
    if (point) Object.assign(row, { tabIndex: 0, onpointerenter: () => point(i), onfocus: () => point(i) });
    if (choose) {
      row.dataset.row = i;
      Object.assign(row, { tabIndex: 0, className: "choice", onclick: () => choose(i) });
      row.addEventListener("keydown", ({ key }) => key === "Enter" && choose(i));
    }
    add(row, "td", { textContent: text, title: text });
    const chart = add(row, "td", { className: "chart" }), bar = add(chart, "span");
    return { i, bar, whisker: errors && add(chart, "i"), figure: add(row, "td", { className: "number" }) };
  });
  function fill(own, suffix = "") {
    heading.textContent = caption + suffix + (errors ? " ± standard error" : "") + cut;
    const [low, high] = range([0, ...rows.flatMap((i) => [-1, 1].map((way) => own[i] + way * (errors?.[i] || 0)))]);
    const place = ({ style }, a, b) => Object.assign(style, {
      left: `${(100 * (Math.min(a, b) - low)) / (high - low || 1)}%`,
      width: `${(100 * Math.abs(b - a)) / (high - low || 1)}%`,
    });
    for (const { i, bar, whisker, figure } of cells) {
      place(bar, 0, own[i]).background = id === "scores" ? RULE : own[i] > 0 ? RED : BLUE;
      if (errors) place(whisker, own[i] - errors[i], own[i] + errors[i]);
      figure.textContent = signed(own[i]) + (errors ? ` ± ${number(errors[i], 2)}` : "");
    }
  }
  table.classList.toggle("errors", Boolean(errors));
  fill(values);
  return fill;
}
