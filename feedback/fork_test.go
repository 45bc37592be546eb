package feedback

import "testing"

func TestAGateForgetsWhatLiesPastAFork(t *testing.T) {
	before := Gate{Approved: 99, Stepped: 90, Hold: Hold{Position: 99}, Stop: Stop{Position: 99, Reached: true}}
	if got := before.CutBack(100); got != before {
		t.Errorf("a gate before the fork becomes %+v", got)
	}
	past := Gate{
		Paused: true, Approved: 150, Stepped: 120, Hold: Hold{Position: 100},
		Stop: Stop{Position: 150, XID: 7, CatchUp: true, Reached: true},
	}
	want := Gate{Paused: true, Approved: 100, Stepped: 100, Stop: Stop{Position: 100, CatchUp: true}}
	if got := past.CutBack(100); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestADeliveryForgetsWhatLiesPastAFork(t *testing.T) {
	before := Delivery{Started: 10, Offered: 30, Passed: 20, Resent: Resent{Position: 99}, Doubt: Doubt{Position: 40}}
	if got := before.CutBack(100); got != before {
		t.Errorf("a delivery before the fork becomes %+v", got)
	}
	past := Delivery{Started: 110, Offered: 130, Passed: 120, Resent: Resent{Position: 100}, Doubt: Doubt{Position: 140}}
	want := Delivery{Started: 100, Offered: 100, Passed: 100, Doubt: Doubt{Position: 100}}
	if got := past.CutBack(100); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
