// Histograms. Bin n to either side of the middle one holds magnitudes from 2 ** (low + n - 1) to 2 ** (low + n).

function drawHistogram(element, chart) {
  if (!chart) {
    const annotations = [{ text: "Not recorded", showarrow: false, xref: "paper", yref: "paper" }];
    return draw(element, [], { annotations, xaxis: { visible: false }, yaxis: { visible: false } });
  }
  const side = (chart.shares[0].length - 1) / 2;
  const x = chart.shares[0].map((_, at) => at - side);
  const signed = (bin, exponent) => number(Math.sign(bin) * 2 ** (chart.low + Math.abs(bin) + exponent));
  const spans = x.map((bin) => (bin ? `${signed(bin, -1)} to ${signed(bin, 0)}` : `within ±${number(2 ** chart.low)}`));
  const traces = chart.shares.map((shares, at) => ({
    x, y: shares, name: `step ${whole(chart.steps[at])}`, hoverinfo: "text",
    hovertext: shares.map((share, bin) => `${spans[bin]}<br><b>${number(100 * share)}%</b> at step ${whole(chart.steps[at])}`),
    ...(at === chart.shares.length - 1
      ? { type: "bar", marker: { color: color("figure") } }
      : { mode: "lines", line: { shape: "hvh", color: color("warning"), width: 1.4 } }),
  }));
  // Ticks at powers of ten, as many as there is room for.
  const [tickvals, ticktext] = [[0], ["0"]];
  const room = (x.length * 55) / element.clientWidth;
  for (let power = Math.floor((chart.low + side) * Math.log10(2)), last = Infinity; ; power--) {
    const place = power * Math.log2(10) - chart.low + 0.5;
    if (place < room) break;
    if (last - place < room) continue;
    last = place;
    tickvals.push(place, -place);
    ticktext.push(number(10 ** power), number(-(10 ** power)));
  }
  return draw(element, traces, {
    showlegend: true, bargap: 0.12,
    xaxis: { tickvals, ticktext, tickangle: 0, fixedrange: true },
    yaxis: { tickformat: ".0%", rangemode: "tozero" },
  });
}
