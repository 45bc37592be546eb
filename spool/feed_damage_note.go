package spool

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

const (
	damageFile = "DAMAGE"
	// maxNotedDamage limits the lines of that file. The last one covers all further damage.
	maxNotedDamage = 256
	notedCause     = "it was found damaged before the relay was last started"
)

// noteDamage durably lists the damage that is known, so that it shows again after a restart without being read.
// It does nothing on a volume that is nearly full, where a write could wait. Nothing is mended there either.
func (l *FeedLog) noteDamage() error {
	l.noteMu.Lock()
	defer l.noteMu.Unlock()
	text := encodeDamageNote(l.health.within(l.extent()))
	if text == l.noted || l.db.readOnly || l.db.volume.isCramped() {
		return nil
	}
	err := l.db.whileOpen(func() error { return writeFile(l.spool.fs, l.damagePath(), []byte(text)) })
	if err == nil {
		l.noted = text
	}
	return err
}

// recallDamage takes over what noteDamage listed. The next inspection checks it, as it does all known damage.
func (l *FeedLog) recallDamage() error {
	content, err := readFile(l.spool.fs, l.damagePath())
	if err != nil && !unreadable(err) {
		return err
	}
	found, valid := decodeDamageNote(string(content))
	l.noted = string(content)
	if err != nil || !valid {
		// The whole log is inspected instead, and the file is then written anew.
		l.noted, l.db.suspect = "unknown", true
	}
	for i := range found {
		found[i].Feed = l.id
	}
	l.health.record(everything, found)
	return nil
}

func (l *FeedLog) damagePath() string { return l.spool.fs.PathJoin(l.spool.feedPath(l.id), damageFile) }

func encodeDamageNote(all []Damage) string {
	var text strings.Builder
	for i, d := range all[:min(len(all), maxNotedDamage)] {
		if i == maxNotedDamage-1 {
			d.To = all[len(all)-1].To
		}
		fmt.Fprintf(&text, "%s %s\n", d.From, d.To)
	}
	return text.String()
}

func decodeDamageNote(text string) (all []Damage, valid bool) {
	for line := range strings.Lines(text) {
		first, second, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		from, fromErr := protocol.ParseLSN(first)
		to, toErr := protocol.ParseLSN(second)
		if fromErr != nil || toErr != nil || from >= to || len(all) == maxNotedDamage {
			return nil, false
		}
		all = append(all, Damage{From: from, To: to, Cause: notedCause})
	}
	return all, true
}
