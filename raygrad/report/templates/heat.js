// Heat maps. A grid has `labels`, of which `perRow` share a row, and maps of [rows, columns] between `edges`.

const rowCount = (grid) => Math.ceil(grid.labels.length / grid.perRow);

// What tells names apart is mostly their number and their end.
function shortened(name, most) {
  if (name.length <= most) return name;
  const brief = name.replace(/\.(w)eight$|\.(b)ias$/, ".$1$2");
  if (brief.length <= most) return brief;
  const numbered = brief.replace(/^\D+\.(?=\d)/, "…");
  return numbered.length <= most ? numbered : `${numbered.slice(0, 4)}…${numbered.slice(5 - most)}`;
}

function rowLabel(grid, row) {
  const labels = grid.labels.slice(row * grid.perRow, (row + 1) * grid.perRow);
  return labels.length > 1 ? `${labels[0]} to ${labels.at(-1)}` : labels[0];
}

// Each cell over the median of its row, or of the others in its column.
function ratios(rows, against) {
  if (against === "row") {
    return rows.map((row) => {
      const level = quantile(row.filter((value) => value > 0), 0.5);
      return row.map((value) => value / level);
    });
  }
  const middles = rows[0].map((_, column) => {
    const sorted = rows.map((row) => row[column]).filter(Number.isFinite).sort((a, b) => a - b);
    const middle = Math.floor((sorted.length - 2) / 2);
    return [sorted[middle], sorted[middle + 1]];
  });
  return rows.map((row) => row.map((value, at) => value / middles[at][value <= middles[at][0] ? 1 : 0]));
}

// `reach` is how many factors of ten from the level take the strongest colour.
function colorScale(logarithms, reach) {
  if (reach) {
    const stops = ["coldest", "cold", "neutral", "hot", "hottest"].map(color);
    const ticks = [-1, -0.5, 0, 0.5, 1].map((share) => share * reach);
    const factor = (tick) => +(10 ** Math.abs(tick)).toPrecision(2);
    const ticktext = ticks.map((tick) => (tick < 0 ? "÷" : "×") + factor(tick));
    return { stops: stops.map((stop, at) => [at / 4, stop]), low: -reach, high: reach, ticks, ticktext };
  }
  const all = logarithms.flat();
  const high = quantile(all, 1) || 0;
  const low = Math.min(quantile(all, 0.01) || 0, high - 0.01);
  const ticks = [0, 1 / 3, 2 / 3, 1].map((share) => low + share * (high - low));
  return { stops: "Viridis", low, high, ticks, ticktext: ticks.map((tick) => number(10 ** tick)) };
}

// `against` is "row", "column", or false for absolute values. `rings` are { step, row }. Without a `range` of steps
// it is a flight record, whose last step is drawn wider.
function drawHeat(element, grid, map, { against, reach, range, rings = [] }) {
  const columns = map.edges.length - 1;
  const rows = Array.from({ length: rowCount(grid) }, (_, row) => map.values.slice(row * columns, (row + 1) * columns));
  const shown = against ? ratios(rows, against) : rows;
  const logarithms = shown.map((row) => row.map(Math.log10));
  const scale = colorScale(logarithms, against && reach);
  const spans = map.edges.slice(1).map((end, at) => {
    const first = map.edges[at];
    return end - first > 1 ? `steps ${whole(first)} to ${whole(end - 1)}` : `step ${whole(first)}`;
  });
  const hovertext = rows.map((row, index) => {
    const label = plain(rowLabel(grid, index));
    const times = (ratio) => (against && Number.isFinite(ratio) ? ` (×${number(ratio)})` : "");
    return row.map((value, at) => `${label}<br>${spans[at]}<br><b>${number(value)}</b>${times(shown[index][at])}`);
  });
  const cells = {
    type: "heatmap", x: map.edges.map((edge) => edge - 0.5), y: Array.from({ length: rows.length + 1 }, (_, row) => row - 0.5),
    hovertext, hoverinfo: "text", hoverongaps: false,
  };
  if (!range) cells.x[columns] += Math.floor(0.06 * (map.edges[columns] - map.edges[0]));
  const last = map.edges[columns - 1];
  const lookBack = [75, 50, 25].map((back) => last - back);
  const flightAxis = {
    fixedrange: true, range: [cells.x[0], cells.x[columns]], tickangle: 0,
    tickvals: [...lookBack, (cells.x[columns - 1] + cells.x[columns]) / 2], ticktext: [...lookBack, last].map(whole),
  };
  const narrow = element.clientWidth < 440;
  const traces = [
    {
      ...cells, colorscale: scale.stops, zmin: scale.low, zmax: scale.high,
      z: logarithms.map((row, index) => finite(row.map((value, at) => (rows[index][at] === 0 ? scale.low : value)))),
      colorbar: {
        tickvals: scale.ticks, ticktext: scale.ticktext, thickness: 8, outlinewidth: 0, xpad: narrow ? 2 : 6, x: 1,
        lenmode: "pixels", len: Math.min(170, element.clientHeight - 30), y: 1, yanchor: "top", ypad: 4,
      },
    },
  ];
  if (map.values.includes(Infinity)) {
    const colorscale = [0, 1].map((end) => [end, color("nonfinite")]);
    traces.push({ ...cells, colorscale, showscale: false, z: rows.map((row) => row.map((value) => (value === Infinity ? 1 : null))) });
  }
  traces.push({
    x: rings.map((ring) => ring.step), y: rings.map((ring) => ring.row), mode: "markers", hoverinfo: "skip",
    marker: { symbol: "circle-open", size: 15, color: color("text"), line: { width: 1.2 } },
  });
  const every = Math.ceil((rows.length * 13) / (element.clientHeight - 36));
  const tickvals = rows.map((_, row) => row).filter((row) => row % every === 0);
  const ticktext = tickvals.map((row) => plain(shortened(grid.labels[row * grid.perRow], narrow ? 16 : 32)));
  const migrations = range ? data.marks.filter((mark) => mark.kind === "migration") : [];
  return draw(element, traces, {
    margin: { l: 8, r: 8, t: 10, b: 26 },
    xaxis: range ? { range } : flightAxis,
    yaxis: { range: [rows.length - 0.5, -0.5], tickvals, ticktext, tickfont: { size: 10 }, showgrid: false, ticklabelstandoff: 4 },
    shapes: migrations.map((mark) => upright(mark.step - 0.5, "migration", { layer: "above" })),
  });
}
