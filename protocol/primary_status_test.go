package protocol

import (
	"bytes"
	"testing"
	"time"
)

// A relay passes on the very bytes that the primary sent.
func FuzzPrimaryStatus(f *testing.F) {
	const header = 5
	status := PrimaryStatus{Written: 1 << 40, OldestCommitting: 1<<32 + 7, Next: 1<<32 + 9, Time: time.Now()}
	f.Add(status.Append(nil)[header:])
	f.Add(AppendPrimaryStatusRequest(nil, time.Now())[header:])
	f.Add([]byte("s"))
	f.Fuzz(func(t *testing.T, body []byte) {
		status, err := ParsePrimaryStatus(body)
		if valid := len(body) >= 33 && body[0] == 's'; valid != (err == nil) {
			t.Fatalf("%q: %v", body, err)
		}
		if err == nil && !bytes.HasPrefix(body, status.Append(nil)[header:]) {
			t.Errorf("%q became %q", body, status.Append(nil))
		}
		if valid := len(body) >= 9 && body[0] == 'p'; valid != (CheckPrimaryStatusRequest(body) == nil) {
			t.Errorf("%q as a request: %v", body, CheckPrimaryStatusRequest(body))
		}
	})
}
