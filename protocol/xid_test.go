package protocol

import "testing"

func TestAnXIDIsWidenedAcrossAWraparound(t *testing.T) {
	for _, c := range []struct {
		near FullXID
		xid  XID
		want FullXID
	}{
		{NewFullXID(2, 900), 700, NewFullXID(2, 700)},
		{NewFullXID(2, 900), 1<<32 - 5, NewFullXID(1, 1<<32-5)},
		{NewFullXID(2, 1<<32-5), 7, NewFullXID(3, 7)},
		{NewFullXID(2, 900), 0, 0},
	} {
		if got := c.near.Widen(c.xid); got != c.want {
			t.Errorf("%d near %d: got %d, want %d", c.xid, c.near, got, c.want)
		}
	}
}
