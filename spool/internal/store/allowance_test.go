package store

import (
	"testing"
	"testing/synctest"
)

func TestAWriterWaitsForTheNextGrant(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, writes := newAllowance(), make(chan struct{}, 10)
		expect := func(when string, want int) {
			t.Helper()
			synctest.Wait()
			if len(writes) != want {
				t.Fatalf("%s: %d writes, want %d", when, len(writes), want)
			}
		}
		a.Grant(15)
		go func() {
			for range cap(writes) {
				a.Take(10)
				writes <- struct{}{}
			}
		}()

		<-a.Spent()
		expect("under the first grant", 2)
		a.Grant(10)
		expect("under the second", 3)
		for range cap(writes) { // No grant comes, and the writer goes on after its wait.
			<-writes
		}
	})
}
