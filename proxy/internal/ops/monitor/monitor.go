// Package monitor answers on the HTTP listener: metrics, two probes and a status page. It changes nothing, and all that
// it shows comes from the relay's admin.Status.
//
// One goroutine takes every status. So however many requests come, they take the relay's locks at most once a second,
// and a relay that is stuck ties up only that goroutine.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
)

const (
	maxHeaderSize = 16 << 10
	readTimeout   = 5 * time.Second
	writeTimeout  = 20 * time.Second
	// idleTimeout outlasts the usual scrape intervals.
	idleTimeout = 90 * time.Second
)

// Serve answers HTTP requests until ctx ends, and then closes the listener. Once Serve has returned, status is not
// called again.
func Serve(ctx context.Context, listener net.Listener, status func() (admin.Status, error), log *zap.Logger) error {
	address, _ := listener.Addr().(*net.TCPAddr)
	loopback := address != nil && address.IP.IsLoopback()
	log.Info("serving metrics and the status page", zap.Stringer("address", listener.Addr()))
	if !loopback {
		log.Warn("the status page and the metrics need no login; limit who can reach their address")
	}

	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	source := newSampler(status, log)
	running.Go(func() { source.run(ctx) })

	var open connections
	server := &http.Server{
		Handler: routes(ctx, source, loopback), ConnState: open.track, DisableGeneralOptionsHandler: true,
		MaxHeaderBytes: maxHeaderSize, ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: zap.NewStdLog(log),
	}
	running.Go(func() {
		<-ctx.Done()
		_ = server.Close() // server.Serve reports the errors that matter.
		open.served.Wait()
	})
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("could not serve HTTP: %w", err)
	}
	return nil
}

// routes returns the handler of all paths. On a loopback address it refuses foreign host names, except for the two
// probes, whose answers are fixed words.
func routes(ctx context.Context, source *sampler, loopback bool) http.Handler {
	private := http.NewServeMux()
	private.Handle("/metrics", metricsHandler(ctx, source))
	private.Handle("/{$}", &pageHandler{source: source})
	private.Handle("/page.css", asset("text/css", pageStyle))
	private.Handle("/page.js", asset("text/javascript", pageScript))

	mux := http.NewServeMux()
	mux.Handle("/healthz", probe(source, func(admin.Status) error { return nil }))
	mux.Handle("/readyz", probe(source, problems.MayServe))
	if loopback {
		mux.Handle("/", localNamesOnly(private))
	} else {
		mux.Handle("/", private)
	}
	return readOnly(mux)
}
