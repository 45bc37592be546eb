package feedback

import (
	"testing"

	"pgregory.net/rapid"
)

func TestWhatFitsInto1024Descriptors(t *testing.T) {
	for _, c := range []struct {
		d            Descriptors
		fits, socket bool
	}{
		{Descriptors{Sockets: 250, Sessions: 250}, true, true},
		{Descriptors{Sockets: 251, Sessions: 251}, false, true},
		{Descriptors{Sockets: 284, Sessions: 250}, false, true},
		{Descriptors{Sockets: 285, Sessions: 250}, false, false},
		{Descriptors{Feeds: 39}.WithConsumers(), true, true},
		{Descriptors{Feeds: 40}.WithConsumers(), false, true},
		{Descriptors{Feeds: 64}, false, false},
	} {
		c.d.Limit = 1024
		if c.d.Fits() != c.fits || c.d.FitsWithSpares() != c.socket {
			t.Errorf("%+v: fits is %t, and with the spares %t", c.d, c.d.Fits(), c.d.FitsWithSpares())
		}
	}
}

func TestTheAdvisedLimitOnDescriptorsIsEnough(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sessions := rapid.IntRange(1, 100_000).Draw(t, "sessions")
		d := Descriptors{Feeds: rapid.IntRange(0, 128).Draw(t, "feeds"), Sockets: sessions, Sessions: sessions}
		d.Limit = d.Needed()
		if !d.Fits() || d.MaxSessions() != sessions {
			t.Fatalf("%+v has room for %d sessions", d, d.MaxSessions())
		}
	})
}
