// What all charts share.

function bytesOf(base64) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

// Plotly is stored compressed, since it would be half of the largest report and nearly all of a small one.
const zipped = new Blob([bytesOf(document.getElementById("plotly").textContent)]).stream();
const library = await new Response(zipped.pipeThrough(new DecompressionStream("gzip"))).text();
document.head.append(Object.assign(document.createElement("script"), { textContent: library }));

const ARRAYS = { int32: Int32Array, float32: Float32Array };

function unpack(key, value) {
  const type = value && typeof value === "object" && Object.keys(ARRAYS).find((name) => name in value);
  if (!type) return value;
  return Array.from(new ARRAYS[type](bytesOf(value[type]).buffer));
}

const data = JSON.parse(document.getElementById("data").textContent, unpack);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const finite = (values) => values.map((value) => (Number.isFinite(value) ? value : null));
const whole = (value) => value.toLocaleString("en-US");

// Plotly reads tags such as <a> and <b> in every label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function number(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "-" : "not finite";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(2).replace(/\.?0+e/, "e") : `${+value.toPrecision(3)}`;
}

// Of the finite values; NaN if there is none.
function quantile(values, share) {
  const sorted = Float64Array.from(values.filter(Number.isFinite)).sort();
  return sorted.length ? sorted[Math.floor(share * (sorted.length - 1))] : NaN;
}

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: color("grid"), linecolor: color("line"), zeroline: false, automargin: true };
  const defaults = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 44, r: 8, t: 14, b: 26 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: color("muted") },
    hoverlabel: { bgcolor: color("card"), bordercolor: color("line"), font: { color: color("text") }, align: "left" },
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1.03, yanchor: "bottom", bgcolor: "rgba(0,0,0,0)" },
    // On a touch screen a drag has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, showgrid: false, showline: true, hoverformat: ",d", ...xaxis },
    yaxis: { ...axis, exponentformat: "e", fixedrange: true, ...yaxis },
  };
  return Plotly.react(element, traces, { ...defaults, ...layout }, { displayModeBar: false, showTips: false, doubleClick: false });
}

const upright = (step, kind, style) => ({
  type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below",
  line: { color: color(kind), width: 1, dash: "dot" }, ...style,
});
