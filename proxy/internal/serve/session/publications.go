package session

import (
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

// warnOfMissingPublications sends the warning of PostgreSQL 18 for each publication that a slot's feed goes without.
func (s *session) warnOfMissingPublications(name protocol.SlotName) {
	info, _ := s.Slots.Find(name)
	if info.Queue == nil || s.majorVersion() < 18 {
		return
	}
	feed := info.Queue.Share()
	if feed == nil {
		return
	}
	for _, publication := range feed.Record().Census.Missing(feed.Key().Publications) {
		// If this fails, so will the stream.
		_ = s.conn.Send(&pgproto3.NoticeResponse{
			Severity: "WARNING", SeverityUnlocalized: "WARNING", Code: string(protocol.ObjectNotInPrerequisiteState),
			Message: `skipped loading publication "` + publication + `"`,
			Detail:  "The publication did not exist when the relay last looked.",
			Hint:    "Create the publication if it does not exist.",
		})
	}
}
