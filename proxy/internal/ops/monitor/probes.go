package monitor

import (
	"errors"
	"io"
	"net/http"

	"github.com/walrelay/walrelay/proxy/admin"
)

var (
	errMirror       = errors.New("this relay is a mirror, and is not promoted")
	errNeverReached = errors.New("the relay has never reached its upstream")
	errReplaced     = errors.New("the relay was replaced by its mirror, or cannot tell yet")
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

// mayServe returns an error if the relay refuses every consumer. The upstream's state does not count, since the relay
// serves its spool without the upstream.
func mayServe(s admin.Status) error {
	switch {
	case isMirror(s):
		return errMirror
	case s.Spool.SystemID == 0:
		return errNeverReached
	case s.Mirror != nil && s.Mirror.Refusing:
		return errReplaced
	}
	return nil
}

func isMirror(s admin.Status) bool { return s.Mirror != nil && s.Mirror.Role == "mirror" }

func connected(u admin.Upstream) bool { return u.State == "streaming" || u.State == "reachable" }
