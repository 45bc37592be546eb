package monitor

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

const (
	// The size of a chart is that of the viewBox in page.html.
	chartWidth, chartHeight = 180, 40
	// minChartScale keeps the jitter of a consumer that keeps up from looking like a mountain.
	minChartScale = 1 << 20
)

// chart is the line of a lag over historySpan, scaled to its own peak.
type chart struct {
	Now, Peak string
	// Late is the present lag in time, if there is one.
	Late time.Duration
	// Line is the points attribute of an SVG polyline. Left is the x of its first point.
	Line string
	Left int
}

func newChart(past []point, now uint64) *chart {
	points, peak := slices.Concat(past, []point{{0, float64(now)}}), 0.0
	for _, p := range points {
		peak = max(peak, p.value)
	}
	x := func(i int) int {
		return chartWidth - int(math.Round(chartWidth*points[i].age.Seconds()/historySpan.Seconds()))
	}
	y := func(i int) int {
		return chartHeight - int(math.Round(chartHeight*points[i].value/max(peak, minChartScale)))
	}
	// The line starts at least one unit before the right edge, or a single sample would be invisible.
	c := &chart{Now: size(now), Peak: size(uint64(peak)), Left: min(x(0), chartWidth-1)}
	var line strings.Builder
	fmt.Fprintf(&line, "%d,%d", c.Left, y(0))
	for i := 1; i < len(points)-1; i++ {
		if y(i) != y(i-1) || y(i) != y(i+1) {
			fmt.Fprintf(&line, " %d,%d", x(i), y(i))
		}
	}
	fmt.Fprintf(&line, " %d,%d", chartWidth, y(len(points)-1))
	c.Line = line.String()
	return c
}
