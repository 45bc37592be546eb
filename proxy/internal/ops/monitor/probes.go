package monitor

import (
	"io"
	"net/http"

	"github.com/walrelay/walrelay/proxy/admin"
)

// probe answers 200 if there is a status and it passes the check.
func probe(source *sampler, check func(admin.Status) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		now, err := source.get(r.Context())
		if err == nil {
			err = check(now.Status)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n") // An error means that the client has left.
	})
}
