// Package monitor answers on the HTTP listener. It only reads: all that it shows comes from a status.
package monitor

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
)

// Serve answers until ctx ends, and then closes the listener.
func Serve(ctx context.Context, listener net.Listener, status func() (admin.Status, error), log *zap.Logger) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if _, err := status(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, ErrorLog: zap.NewStdLog(log)}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
