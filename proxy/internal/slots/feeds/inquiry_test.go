package feeds_test

import (
	"context"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
)

func TestARequestIsNeverAnsweredByAnInquiryThatWasSentBeforeIt(t *testing.T) {
	var inquiries feeds.Inquiries
	first, second := inquiries.Join(), inquiries.Join()
	sent := inquiries.Take(t.Context())
	late := inquiries.Join()
	sent.Finish(protocol.PrimaryStatus{Written: 10}, nil)

	for _, inquiry := range []*feeds.Inquiry{first, second} {
		if status, err := inquiry.Result(); !notify.Fired(inquiry.Done()) || status.Written != 10 || err != nil {
			t.Errorf("an early request got %+v, %v", status, err)
		}
	}
	if notify.Fired(late.Done()) || inquiries.Take(t.Context()) != late {
		t.Error("the late request did not get an inquiry of its own")
	}
}

func TestAnInquiryOutlastsAStreamThatHasEnded(t *testing.T) {
	var inquiries feeds.Inquiries
	ended, end := context.WithCancel(t.Context())
	end()
	asked := inquiries.Join()
	if inquiries.Take(ended) != nil || inquiries.Take(t.Context()) != asked {
		t.Error("the inquiry did not wait for the next stream")
	}
}
