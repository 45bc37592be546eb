package feedback

import (
	"slices"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestPrimariesPreferOurCluster(t *testing.T) {
	primary, standby := Host{SystemID: 7, Primary: true}, Host{SystemID: 7}
	foreign, silent := Host{SystemID: 8, Primary: true}, Host{}
	for name, c := range map[string]struct {
		hosts []Host
		ours  protocol.SystemID
		want  []int
	}{
		"one primary":               {[]Host{standby, silent, primary}, 7, []int{2}},
		"none":                      {[]Host{standby, silent}, 7, nil},
		"a split brain":             {[]Host{primary, standby, primary}, 7, []int{0, 2}},
		"ours beside another's":     {[]Host{foreign, primary}, 7, []int{1}},
		"only another's":            {[]Host{standby, foreign}, 7, []int{1}},
		"two, before first contact": {[]Host{foreign, primary}, 0, []int{0, 1}},
	} {
		if got := Primaries(c.hosts, c.ours); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
