package check

import (
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
)

// judgeDescriptors compares the limit on open files with what the settings allow. It is this process's limit, which
// is the relay's only if the relay runs the check.
func (f *facts) judgeDescriptors() []admin.Finding {
	const topic = admin.TopicOpenFiles
	if f.openFiles == 0 {
		return nil
	}
	now, sessions := feedback.Descriptors{Limit: f.openFiles}, f.Config.Consumer.MaxConnections
	if f.Status != nil {
		now.Feeds = len(f.Status.Feeds)
	}
	most := feedback.Descriptors{
		Limit: now.Limit, Feeds: max(now.Feeds, feedback.MaxFeeds), Sockets: sessions, Sessions: sessions,
	}.WithConsumers()
	if most.Fits() {
		return []admin.Finding{passed(topic, "the limit of %d open files is enough", now.Limit)}
	}
	message := fmt.Sprintf("the limit of %d open files leaves room for %d sessions beside %d feeds, "+
		"and the relay allows %d sessions and %d feeds", now.Limit, now.MaxSessions(), now.Feeds, sessions, feedback.MaxFeeds)
	level := failureIf(now.MaxSessions() < max(1, now.Feeds))
	return []admin.Finding{found(level, topic, message, fmt.Sprintf(descriptors.Hint, most.Needed()))}
}
