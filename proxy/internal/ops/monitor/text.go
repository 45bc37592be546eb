package monitor

import (
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/walrelay/walrelay/proxy/internal/units"
)

// printable is a mapping for strings.Map, which also replaces invalid UTF-8. It keeps users' text from hiding or
// reordering the text around it.
func printable(r rune) rune {
	switch {
	case r >= ' ' && r <= '~':
		return r
	case unicode.IsSpace(r):
		return ' '
	case unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r):
		return utf8.RuneError
	}
	return r
}

// clip cuts text off after length characters, and then adds an ellipsis.
func clip(text string, length int) string {
	if len(text) <= length || utf8.RuneCountInString(text) <= length {
		return text
	}
	return string([]rune(text)[:length]) + "…"
}

// size writes bytes in PostgreSQL's units, where a kB has 1024.
func size(bytes uint64) string {
	value, names := float64(bytes), []string{"B", "kB", "MB", "GB", "TB"}
	for value >= 1024 && len(names) > 1 {
		value, names = value/1024, names[1:]
	}
	if value < 10 && bytes >= 1024 {
		return fmt.Sprintf("%.1f %s", value, names[0])
	}
	return fmt.Sprintf("%.0f %s", value, names[0])
}

// span writes a duration in no more than its two largest units.
func span(d time.Duration) string {
	switch {
	case d < time.Second:
		return "0s"
	case d < time.Hour:
		return units.FormatDuration(d.Truncate(time.Second))
	case d < 24*time.Hour:
		return units.FormatDuration(d.Truncate(time.Minute))
	}
	return units.FormatDuration(d.Truncate(time.Hour))
}

// words makes a state's name fit for a sentence.
func words[T ~string](state T) string { return strings.ReplaceAll(string(state), "_", " ") }

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
