package config

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/walrelay/walrelay/protocol"
)

const (
	standbyTable = "standby"
	maxStandbys  = 32
)

// Standby is a [[standby]] table: a server that the relay copies slots to.
type Standby struct {
	Conninfo string
	// Slots are patterns for the primary's slots that are copied in addition to the relay's own.
	Slots []string
}

// Selects reports whether the standby is to have a copy of one of the primary's slots.
func (s Standby) Selects(slot protocol.SlotName) bool {
	return slices.ContainsFunc(s.Slots, func(pattern string) bool {
		matched, _ := path.Match(pattern, string(slot))
		return matched
	})
}

func isStandbyKey(key string) bool {
	return key == standbyTable || strings.HasPrefix(key, standbyTable+".")
}

// standbysReader collects [[standby]] tables.
type standbysReader struct {
	standbys []Standby
	where    []string
}

func (r *standbysReader) header(table string, repeatable bool, where string) error {
	switch {
	case table != standbyTable || !repeatable:
		return fmt.Errorf("%s: there can be many standbys; write [[standby]] for each", where)
	case len(r.standbys) >= maxStandbys:
		return fmt.Errorf("%s: there can be at most %d standbys", where, maxStandbys)
	}
	r.standbys, r.where = append(r.standbys, Standby{}), append(r.where, where)
	return nil
}

func (r *standbysReader) set(key string, value *unstable.Node) error {
	if len(r.standbys) == 0 {
		return errors.New("it belongs below a line [[standby]]")
	}
	standby, leaf := &r.standbys[len(r.standbys)-1], strings.TrimPrefix(key, standbyTable+".")
	text, err := valueText(value, leaf == "slots")
	switch {
	case leaf != "conninfo" && leaf != "slots":
		return unknownKey(leaf, "conninfo", "slots")
	case err != nil:
	case leaf == "conninfo":
		standby.Conninfo, err = parseText(text)
	default:
		standby.Slots = strings.Fields(strings.ReplaceAll(text, ",", " "))
		for _, pattern := range standby.Slots {
			err = errors.Join(err, checkPattern(pattern))
		}
	}
	return err
}

func (r *standbysReader) check() error {
	if i := slices.IndexFunc(r.standbys, func(s Standby) bool { return s.Conninfo == "" }); i >= 0 {
		return fmt.Errorf(`%s: this [[standby]] has no conninfo; write conninfo = "host=... dbname=postgres"`, r.where[i])
	}
	return nil
}
