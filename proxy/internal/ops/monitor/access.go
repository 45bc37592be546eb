package monitor

import (
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"
)

const contentPolicy = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"

// readOnly admits GET and HEAD, and keeps every answer out of caches and other sites' pages.
func readOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentPolicy)
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Referrer-Policy", "no-referrer")
		header.Set("Cache-Control", "no-store")
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			header.Set("Allow", "GET, HEAD")
			http.Error(w, "this listener is read-only", http.StatusMethodNotAllowed)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// localNamesOnly stops DNS rebinding: a web site that points its own name at a loopback
// address has the visitor's browser send that name.
func localNamesOnly(next http.Handler) http.Handler {
	machine, _ := os.Hostname() // After an error, the machine's name is not admitted.
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host := strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), ".")
		_, err := netip.ParseAddr(host)
		if err != nil && host != "" && !strings.EqualFold(host, "localhost") && !strings.EqualFold(host, machine) {
			http.Error(w, "on a loopback address, ask for localhost or an IP address; have a reverse proxy send that as Host",
				http.StatusMisdirectedRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}
