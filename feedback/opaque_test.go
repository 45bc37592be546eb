package feedback

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

var lines = protocol.Selection{Plugin: protocol.Wal2json, PluginOptions: map[string]string{"format-version": "2"}}

func TestAnOpaqueLegLacksAllThatDiffers(t *testing.T) {
	has := Asking{Selection: lines, Settings: map[string]string{"datestyle": "ISO, MDY", "client_encoding": "UTF8"}}
	for what, c := range map[string]struct {
		wants Asking
		lacks string
	}{
		"the same": {has, ""},
		"settings that write the same": {
			Asking{Selection: lines, Settings: map[string]string{"datestyle": "ISO, DMY", "client_encoding": "LATIN1"}}, "",
		},
		"another DateStyle": {
			Asking{Selection: lines, Settings: map[string]string{"datestyle": "German"}},
			`values under datestyle "German", as it has them under "ISO, MDY"`,
		},
		"another format": {
			Asking{Selection: protocol.Selection{Plugin: protocol.Wal2json}},
			`the output of wal2json with its default options, as it has that of wal2json with format-version="2"`,
		},
	} {
		m := Compare(has, c.wants, Leg{}, nil)
		// A doubt would have the relay read the rows.
		if got := strings.Join(m.Missing(), "; "); got != c.lacks || m.MayDoubt(0) {
			t.Errorf("%s: %q, %+v", what, got, m)
		}
	}
}

func TestAnAdoptionGuessesNoOptions(t *testing.T) {
	for what, c := range map[string]struct {
		AdoptingOpaque
		want string
	}{
		"nothing known":          {AdoptingOpaque{}, "cannot tell"},
		"after a tunnel":         {AdoptingOpaque{Last: lines}, `with format-version="2"`},
		"after another plugin's": {AdoptingOpaque{Last: protocol.Selection{Plugin: protocol.TestDecoding}}, "cannot tell"},
		"none":                   {AdoptingOpaque{Defaults: true, Last: lines}, "with its default options"},
		"named": {
			AdoptingOpaque{Named: []protocol.Option{{Name: "include-pk"}}, Last: lines}, `with include-pk="true"`,
		},
	} {
		c.Plugin = protocol.Wal2json
		selection, err := c.Selection()
		got := selection.PluginAndOptions()
		if err != nil {
			got = fmt.Sprint(err)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", what, got, c.want)
		}
	}
}
