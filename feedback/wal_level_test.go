package feedback

import "testing"

func TestReplicaAllowsDecodingFrom19On(t *testing.T) {
	for level, first := range map[string]int{"logical": 14, "replica": 19, "minimal": 99} {
		for major := 14; major <= 20; major++ {
			if got := AllowsDecoding(major, level); got != (major >= first) {
				t.Errorf("%s on %d: got %t", level, major, got)
			}
		}
	}
}
