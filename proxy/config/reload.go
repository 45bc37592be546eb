package config

import "slices"

// Reloaded returns the settings that a running relay goes by once it has read next.
// pending has the keys whose new values need a restart.
//
// It takes next's connection strings. Whether those lead to the same servers is the caller's to check.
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

// sameStandbys disregards connection strings.
func sameStandbys(a, b []Standby) bool {
	return slices.EqualFunc(a, b, func(x, y Standby) bool { return slices.Equal(x.Slots, y.Slots) })
}
