// Line charts: the training figures, and a rank among its peers.

const SERIES = ["figure", "warning", "healthy", "migration", "handled"];
const PIXELS_AN_UPRIGHT = 50; // closer ones would hide the curve

// A line cannot show a lone point.
const line = (x, y, name, style) => ({
  x, y: finite(y), name, mode: x.length > 20 ? "lines" : "lines+markers", marker: { size: 4 }, line: { width: 1.4, ...style },
  hovertemplate: `step %{x}<br>${name} %{y:.4~g}<extra></extra>`,
});

function logAxis(values) {
  const positive = values.filter((value) => value > 0);
  const decades = Math.log10(quantile(positive, 1) / quantile(positive, 0));
  return { type: "log", tickformat: ".4~g", ...(decades > 0.7 && { dtick: decades > 2 ? Math.ceil(decades / 5) : "D2" }) };
}

// Whether a few large values would flatten the rest.
function wantsLog(chart) {
  const values = chart.lines.filter((one) => one.role === "figure").flatMap((one) => one.y);
  return chart.name !== "lr" && quantile(values, 0) > 0 && quantile(values, 1) > 10 * quantile(values, 0.5);
}

function markTrace(marks) {
  return {
    x: marks.map((mark) => mark.step), y: marks.map(() => 1), yaxis: "y2", mode: "markers", showlegend: false, cliponaxis: false,
    marker: {
      size: 9, color: marks.map((mark) => color(mark.kind)),
      symbol: marks.map((mark) => (mark.kind === "migration" ? "diamond" : "triangle-down")),
    },
    customdata: marks.map((mark) => mark.anchor),
    hovertext: marks.map((mark) => `step ${whole(mark.step)}<br>${plain(mark.text).replace(". ", "<br>")}`), hoverinfo: "text",
  };
}

function drawCurve(element, chart, log, range) {
  const smoothed = chart.lines.some((one) => one.role === "mean");
  const styleOf = (one) => ({
    figure: smoothed ? { color: color("faint"), width: 1 } : { color: color(SERIES[one.series % SERIES.length]) },
    mean: { color: color("figure"), width: 2 },
    beside: { color: color("beside"), width: 1 },
  })[one.role];
  const traces = chart.lines.map((one) => line(one.x, one.y, one.label, styleOf(one)));
  if (chart.lines.at(-1).role === "beside") traces.reverse(); // so that it lies beneath
  const marks = data.marks.filter((mark) => range[0] <= mark.step && mark.step <= range[1]);
  const uprights = marks.filter((mark) => mark.kind === "migration" || marks.length * PIXELS_AN_UPRIGHT < element.clientWidth);
  const shades = data.nonfinite.map(([first, last]) => ({
    ...upright(first - 0.5, "nonfinite"), type: "rect", x1: last + 0.5, opacity: 0.25,
    fillcolor: color("nonfinite"), line: { color: color("nonfinite"), width: 2 },
  }));
  const visible = chart.lines.flatMap((one) => one.y.filter((y, at) => range[0] <= one.x[at] && one.x[at] <= range[1] && (y > 0 || !log)));
  const [low, high] = [0, 1].map((end) => (log ? Math.log10 : Number)(quantile(visible, end)));
  const spread = high - low || 10 * Math.abs(high) || 1; // a constant, as a rate often is, has none
  const fitted = visible.length && { range: [low - 0.05 * spread, high + 0.09 * spread] };
  return draw(element, [...traces, markTrace(marks)], {
    showlegend: traces.length > 1,
    xaxis: { range },
    yaxis: { ...(log ? logAxis(visible) : { type: "linear", tickformat: ".4~g" }), ...fitted },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [...shades, ...uprights.map((mark) => upright(mark.step, mark.kind, { opacity: 0.6 }))],
  });
}

function drawPeers(element, { step, rank, peers }) {
  const { x, own, least, most, averaged } = peers;
  const traces = [];
  if (least) {
    const name = own ? "other ranks" : "all ranks";
    const edge = { color: color("band"), width: 1.2 };
    traces.push({ ...line(x, least, `least of ${name}`, edge), showlegend: false });
    traces.push({ ...line(x, most, `most of ${name}`, edge), name, fill: "tonexty", fillcolor: color("band") });
  }
  if (averaged) traces.push(line(x, averaged, "averaged", { color: color("figure") }));
  if (own) traces.push(line(x, own, `rank ${rank}`, { color: color("incident") }));
  const lost = x.filter((_, at) => (own ?? averaged ?? [])[at] === Infinity);
  if (lost.length) {
    traces.push({
      x: lost, y: lost.map(() => 0.97), yaxis: "y2", name: "not finite", mode: "markers", hoverinfo: "x+name",
      marker: { symbol: "x", size: 9, color: color("nonfinite") },
    });
  }
  return draw(element, traces, {
    showlegend: true,
    xaxis: { fixedrange: true, tickformat: ",d" },
    yaxis: logAxis([own, least, most, averaged].flatMap((values) => values ?? [])),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [upright(step, "muted")],
  });
}
