package proxy

import (
	"cmp"
	"context"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ops/check"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// statusTimeout is how long Check waits for a running relay to say which slots it has.
const statusTimeout = 10 * time.Second

// Check tests settings, and the upstream that they name, without starting a relay or creating anything. What is wrong
// goes into the report; Check returns an error only if ctx ends.
func Check(ctx context.Context, settings *config.Config) (admin.Report, error) {
	subject, name := check.Subject{Config: settings}, settings.Name
	if checked, err := checkSettings(settings); err != nil {
		subject.Invalid = err
	} else {
		subject.First, subject.PasswordFiles = checked.first, checked.passwordFiles
	}
	asking, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	if status, err := adminclient.New(settings.DataDir).Status(asking); err == nil {
		// A promoted mirror runs under another name than the one in its settings.
		subject.Status, name = &status, protocol.SlotName(status.Name)
	}
	dialer, err := upstream.NewDialer(settings.Upstream.Conninfo, name)
	subject.Dialer, subject.Invalid = dialer, cmp.Or(subject.Invalid, err)
	report := check.Run(ctx, subject)
	return report, ctx.Err()
}
