package problems

import (
	"fmt"
	"strings"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// ExpiryNotice is how long before a certificate or a password expires that becomes a problem.
const ExpiryNotice = 30 * 24 * time.Hour

func reloads(f Facts) (list []admin.Problem) {
	s := f.Status.Settings
	if s.Problem != nil {
		list = append(list, withError(admin.Problem{
			Kind: admin.KindReloadRefused, Level: admin.Warning, Subject: "settings", Cause: "the last reload was refused",
			Remedy: "Correct that, and reload. The earlier settings are still in force.",
		}, s.Problem))
	}
	if len(s.PendingRestart) > 0 {
		list = append(list, admin.Problem{
			Kind: admin.KindRestartPending, Level: admin.Warning, Subject: "settings",
			Cause:  "only a restart applies the changes to " + strings.Join(s.PendingRestart, ", "),
			Remedy: "Restart the relay, or undo the changes.",
		})
	}
	return list
}

func certificate(f Facts) []admin.Problem {
	ends := f.Status.Settings.CertificateExpires
	if ends.IsZero() || ends.Sub(f.Now) >= ExpiryNotice {
		return nil
	}
	p := admin.Problem{
		Kind: admin.KindCertificateExpiring, Level: admin.Warning, Subject: "certificate",
		Cause:  "the certificate that consumers are shown is valid only until " + date(ends),
		Remedy: "Renew tls.cert_file, and have the relay reload it.",
	}
	if !ends.After(f.Now) {
		p.Level = admin.Failure
	}
	return []admin.Problem{p}
}

func staleVerifiers(f Facts) (list []admin.Problem) {
	for _, role := range f.StaleRoles {
		list = append(list, admin.Problem{
			Kind: admin.KindStaleVerifier, Level: admin.Failure, Subject: "role " + role,
			Cause: fmt.Sprintf("role %q cannot log in: the upstream refuses its verifier or password in auth.users_file", role),
			Remedy: "If its rolpassword in pg_authid has changed, copy it again, and reload. " +
				"The upstream says the same if the role is missing, or its password has expired.",
		})
	}
	return list
}
