//go:build torture

package torture

import (
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// gauge is a resource whose use by a relay must not keep growing. The one without a metric is disk space.
type gauge struct {
	name, metric string
	unit         float64
	// slack is how many units the gauge may grow beyond the factor growthAllowed.
	slack float64
}

var gauges = []gauge{
	{"memory, MiB", "process_resident_memory_bytes", 1 << 20, 8},
	{"live heap, MiB", "go_memstats_next_gc_bytes", 2 << 20, 8}, // The metric is twice the live heap.
	{"goroutines", "go_goroutines", 1, 5},
	{"descriptors", "process_open_fds", 1, 5},
	{"disk, MiB", "", 1 << 20, 8},
}

const growthAllowed = 1.15

// sample has the readings of one audit, indexed by relay and then by gauge.
type sample [][]float64

func (c *cluster) takeSample() {
	var s sample
	for _, r := range c.relays() {
		metrics, values := r.monitor.Await("/metrics", http.StatusOK), make([]float64, len(gauges))
		for i, g := range gauges {
			if g.metric == "" {
				values[i] = diskUsed(r.Dir)
			} else {
				_, rest, _ := strings.Cut(metrics, "\n"+g.metric+" ")
				_, err := fmt.Sscan(rest, &values[i])
				c.Must(err)
			}
			values[i] /= g.unit
		}
		s = append(s, values)
	}
	c.samples = append(c.samples, s)
}

// diskUsed returns the bytes allocated to the files under dir. It ignores files that are removed meanwhile.
func diskUsed(dir string) (bytes float64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		if syscall.Lstat(path, &stat) == nil {
			bytes += float64(stat.Blocks * 512)
		}
		return nil
	})
	return bytes
}

// checkFlat fails a soak in which a gauge grows. It compares the median of the run's last quarter with that of
// the second quarter, since buffers and logs fill during the first.
func (c *cluster) checkFlat() {
	quarter := len(c.samples) / 4
	if quarter < 3 {
		c.t.Errorf("%d audits are too few for a soak", len(c.samples))
		return
	}
	table := "the median of each quarter:"
	for r, name := range []string{"first", "mirror", "tier"} {
		for i, g := range gauges {
			var medians []float64
			for part := range slices.Chunk(c.samples[len(c.samples)-4*quarter:], quarter) {
				var values []float64
				for _, s := range part {
					values = append(values, s[r][i])
				}
				medians = append(medians, slices.Sorted(slices.Values(values))[quarter/2])
			}
			table += fmt.Sprintf("\n%-7s %-15s %5.0f", name, g.name, medians)
			if medians[3] > medians[1]*growthAllowed+g.slack {
				c.t.Errorf("%s of %s grows: %.0f", g.name, name, medians)
			}
		}
	}
	c.t.Log(table)
}
