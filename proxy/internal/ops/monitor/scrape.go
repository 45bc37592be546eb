package monitor

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
)

const (
	maxScrapes = 4
	// maxLabelLength is the number of characters after which a label's value is cut off. A problem's words get as
	// many as on the page.
	maxLabelLength = 200
)

func metricsHandler(ctx context.Context, source *sampler) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collector(func() (*snapshot, error) { return source.get(ctx) }))
	options := promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, ErrorLog: zap.NewStdLog(source.log)}
	return promhttp.HandlerFor(registry, options)
}

// collector turns a status into metrics.
type collector func() (*snapshot, error)

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range allMetrics {
		out <- desc
	}
}

// Collect sends the metrics of a fresh status. Without a status it still succeeds, because the Go runtime's metrics
// help most when the relay is stuck.
func (get collector) Collect(out chan<- prometheus.Metric) {
	m := scrape{}
	now, err := get()
	m.flag(mHealthy, err == nil)
	m.flag(mReady, err == nil && problems.MayServe(now.Status) == nil)
	if err == nil {
		m.status(now.Status)
	}
	for s, value := range m {
		out <- prometheus.MustNewConstMetric(s.desc, prometheus.GaugeValue, value, s.labels[:s.count]...)
	}
}

// scrape collects one value for each series. Two metrics with the same labels, even if only after clipping, would make
// Prometheus's client library fail the whole scrape.
type scrape map[series]float64

type series struct {
	desc   *prometheus.Desc
	labels [5]string
	count  int
}

func seriesOf(desc *prometheus.Desc, labels []string) series {
	s := series{desc: desc, count: len(labels)}
	length := maxLabelLength
	if desc == mProblem {
		length = maxTextLength
	}
	for i, label := range labels {
		s.labels[i] = clip(strings.Map(printable, label), length)
	}
	return s
}

// set gives a series a value. If it is set several times, the largest value stays. No value may be negative.
func (m scrape) set(desc *prometheus.Desc, value float64, labels ...string) {
	s := seriesOf(desc, labels)
	m[s] = max(m[s], value)
}

func (m scrape) count(desc *prometheus.Desc, labels ...string) { m[seriesOf(desc, labels)]++ }

func (m scrape) flag(desc *prometheus.Desc, on bool, labels ...string) {
	m.set(desc, 0, labels...)
	if on {
		m.set(desc, 1, labels...)
	}
}

// setKnown sets a series unless value is zero, which means that it is not known.
func (m scrape) setKnown(desc *prometheus.Desc, value float64) {
	if value != 0 {
		m.set(desc, value)
	}
}

func (m scrape) timestamp(desc *prometheus.Desc, at time.Time) {
	if !at.IsZero() {
		m.set(desc, float64(at.UnixMilli())/1000)
	}
}
