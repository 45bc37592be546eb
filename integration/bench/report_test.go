package bench

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// aim is the target for a row's ratio, or for its value if the row has no peer. The zero value sets no target.
type aim struct {
	bound float64
	// least says that bound is a minimum. Otherwise it is a maximum.
	least bool
}

func atMost(bound float64) aim  { return aim{bound: bound} }
func atLeast(bound float64) aim { return aim{bound: bound, least: true} }

func (a aim) met(value float64) bool {
	return a.least && value >= a.bound || !a.least && value <= a.bound
}

func (a aim) verdict(value float64) string {
	text := "≤ " + number(a.bound)
	if a.least {
		text = "≥ " + number(a.bound)
	}
	switch {
	case a.bound == 0:
		return ""
	case a.met(value):
		return text
	}
	return text + ", **missed**"
}

// table is one of the report's tables. Its value is the table's header line.
type table string

const (
	peers  table = "| Work | Peer | walrelay | Peer's | Ratio (range) | Aim |"
	growth table = "| Work | From, to | Large | Small | Ratio (range) | Aim |"
	alone  table = "| Work | Median (range) | Aim |"
)

// row is one comparison, with a value of each side for each round.
type row struct {
	table            table
	work, peer, unit string
	aim              aim
	ours, theirs     []float64
}

var rows []*row

func newRow(t table, work, peer, unit string, a aim) *row {
	rows = append(rows, &row{table: t, work: work, peer: peer, unit: unit, aim: a})
	return rows[len(rows)-1]
}

func (r *row) addOurs(value float64)   { r.ours = append(r.ours, value) }
func (r *row) addTheirs(value float64) { r.theirs = append(r.theirs, value) }

// results returns each round's ratio of ours to theirs, or our value if the row has no peer.
func (r *row) results() []float64 {
	results := slices.Clone(r.ours)
	for i := range min(len(r.theirs), len(results)) {
		results[i] /= r.theirs[i]
	}
	return results
}

// number formats a value with three significant digits and no exponent.
func number(value float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

func (r *row) line() string {
	all := r.results()
	median, spread := quantile(all, 0.5), fmt.Sprintf("(%s to %s)", number(slices.Min(all)), number(slices.Max(all)))
	if r.table == alone {
		return fmt.Sprintf("| %s | %s %s %s | %s |\n", r.work, number(median), r.unit, spread, r.aim.verdict(median))
	}
	return fmt.Sprintf("| %s | %s | %s %s | %s %[4]s | %[6]s %s | %s |\n",
		r.work, r.peer, number(quantile(r.ours, 0.5)), r.unit, number(quantile(r.theirs, 0.5)), number(median),
		spread, r.aim.verdict(median))
}

// report prints the rows that were finished, and writes them and the chart into dir, if that is set.
func report(dir string) error {
	rows = slices.DeleteFunc(rows, func(r *row) bool {
		return len(r.ours) == 0 || r.table != alone && len(r.theirs) != len(r.ours)
	})
	info, _ := os.ReadFile("/proc/cpuinfo")
	_, model, _ := strings.Cut(string(info), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	text := fmt.Sprintf("PostgreSQL %d, %s, %d cores of %s.\n",
		site.Version, runtime.Version(), runtime.NumCPU(), cmp.Or(model, runtime.GOARCH))
	for _, t := range []table{peers, growth, alone} {
		text += fmt.Sprintf("\n%s\n%s|\n", t, strings.Repeat("|---", strings.Count(string(t), "|")-1))
		for _, r := range rows {
			if r.table == t {
				text += r.line()
			}
		}
	}
	fmt.Print(text)
	if dir == "" {
		return nil
	}
	return errors.Join(os.WriteFile(filepath.Join(dir, "performance.md"), []byte(text), 0o644),
		os.WriteFile(filepath.Join(dir, "performance.svg"), []byte(chart()), 0o644))
}

// chart draws how many times better the relay does than each peer, on a scale of doublings.
func chart() string {
	const even, doubling, pitch, top = 680, 60, 22, 46
	var marks strings.Builder
	y := top
	for _, r := range rows {
		if r.table != peers || r.aim.bound == 0 {
			continue
		}
		x := func(ratio float64) float64 {
			if !r.aim.least {
				ratio = 1 / ratio
			}
			return even + doubling*min(max(math.Log2(ratio), -2), 5)
		}
		all, colour := r.results(), "#b3412e"
		median := quantile(all, 0.5)
		if r.aim.met(median) {
			colour = "#2f7d5b"
		}
		fmt.Fprintf(&marks, `<text x="550" y="%d" text-anchor="end">%s</text>`, y+11, r.work)
		fmt.Fprintf(&marks, `<path d="M%d %dH%.0f" stroke="%s" stroke-width="14"/>`, even, y+7, x(median), colour)
		fmt.Fprintf(&marks, `<path d="M%.0f %dH%.0f" stroke="#222"/>`, x(slices.Min(all)), y+7, x(slices.Max(all)))
		fmt.Fprintf(&marks, `<path d="M%.0f %dv20" stroke="#d08a00" stroke-width="3"/>`+"\n", x(r.aim.bound), y-3)
		y += pitch
	}
	var grid strings.Builder
	for power := -2; power <= 5; power++ {
		fmt.Fprintf(&grid, `<path d="M%d %dV%d" stroke="#ccc"/>`+
			`<text x="%[1]d" y="%[4]d" text-anchor="middle">%g×</text>`+"\n",
			even+doubling*power, top-6, y, y+14, math.Exp2(float64(power)))
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="1010" height="%d" `+
		`font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="505" y="22" text-anchor="middle" font-size="14">`+
		`How many times better than the peer: median (bar), range (line) and aim (yellow)</text>
%s%s</svg>
`, y+24, &grid, &marks)
}
