package slots

import "github.com/walrelay/walrelay/proxy/config"

// Apply puts reloaded settings in force.
func (r *Registry) Apply(settings *config.Config) error {
	r.reloaded.Store(settings)
	return r.gates.Apply(settings)
}
