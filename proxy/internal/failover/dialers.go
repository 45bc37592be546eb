package failover

import (
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Dialers returns one for each [[standby]], and refuses a connection string that cannot be used.
func Dialers(settings *config.Config) ([]*upstream.Dialer, error) {
	return dialers(settings, settings.Name)
}
