package feedlog

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	damageFile = "DAMAGE"
	// maxNotedDamage limits the lines of the damage file. The last line covers all further damage.
	maxNotedDamage = 256
	notedCause     = "it was found damaged before the relay was last started"
)

// noteDamage durably lists the damage that is known, so that it shows again after a restart without being read.
// It does nothing on a volume that is nearly full, where a write could wait. Nothing is repaired there either.
func (l *Log) noteDamage() error {
	l.noteMu.Lock()
	defer l.noteMu.Unlock()
	text := encodeDamageNote(l.health.Within(l.extent()))
	if text == l.noted || l.db.ReadOnly || l.db.Volume.Cramped() {
		return nil
	}
	err := l.db.WhileOpen(func() error { return store.WriteFile(l.dir.env.Volume, l.damagePath(), []byte(text)) })
	if err == nil {
		l.noted = text
	}
	return err
}

// recallDamage loads the damage that noteDamage listed before the last start. The next inspection checks it, as it does
// all known damage.
func (l *Log) recallDamage() error {
	content, err := store.ReadFile(l.dir.env.Volume, l.damagePath())
	if err != nil && !damage.Unreadable(err) {
		return err
	}
	found, valid := decodeDamageNote(string(content))
	l.noted = string(content)
	if err != nil || !valid {
		// The whole log is inspected instead, and the file is then written anew.
		l.noted, l.db.Suspect = "unknown", true
	}
	for i := range found {
		found[i].Feed = l.id
	}
	l.health.Record(store.Everything, found)
	return nil
}

func (l *Log) damagePath() string { return l.dir.env.Volume.PathJoin(l.dir.path(l.id), damageFile) }

func encodeDamageNote(all []damage.Range) string {
	var text strings.Builder
	for i, d := range all[:min(len(all), maxNotedDamage)] {
		if i == maxNotedDamage-1 {
			d.To = all[len(all)-1].To
		}
		fmt.Fprintf(&text, "%s %s\n", d.From, d.To)
	}
	return text.String()
}

func decodeDamageNote(text string) (all []damage.Range, valid bool) {
	for line := range strings.Lines(text) {
		first, second, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		from, fromErr := protocol.ParseLSN(first)
		to, toErr := protocol.ParseLSN(second)
		if fromErr != nil || toErr != nil || from >= to || len(all) == maxNotedDamage {
			return nil, false
		}
		all = append(all, damage.Range{From: from, To: to, Cause: notedCause})
	}
	return all, true
}
