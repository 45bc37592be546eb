package config

import "slices"

// Reloaded returns the settings that a running relay uses once it has read next. pending has the keys whose new values
// need a restart.
//
// The result has next's connection strings. The caller must check that they lead to the same servers.
func (c *Config) Reloaded(next *Config) (inForce *Config, pending []string, err error) {
	merged := *c
	for _, s := range settings {
		if s.reload {
			s.copy(&merged, next)
		} else if !s.same(c, next) {
			pending = append(pending, s.Key)
		}
	}
	merged.Slots = next.Slots
	if sameStandbys(c.Standbys, next.Standbys) {
		merged.Standbys = next.Standbys
	} else {
		pending = append(pending, standbyTable)
	}
	return &merged, pending, merged.check()
}

// sameStandbys reports whether two lists of standbys are equal apart from their connection strings.
func sameStandbys(a, b []Standby) bool {
	return slices.EqualFunc(a, b, func(x, y Standby) bool { return slices.Equal(x.Slots, y.Slots) })
}
