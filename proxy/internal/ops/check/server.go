package check

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	oldestVersion, newestVersion = 14, 19
	// spareSenders is how many walsenders should be free for logins, slot commands and base backups.
	spareSenders = 3
)

// judgeServer returns the findings about one host. It judges slots and walsenders only on the host that is chosen as
// the upstream, because the other hosts' slots are copies.
func (f *facts) judgeServer(s server, chosen bool) []admin.Finding {
	if !chosen && upstream.RefusedByMirror(s.down) {
		return []admin.Finding{passed(admin.TopicConnection, "it is a mirror, which serves once it is promoted")}
	}
	if s.down != nil {
		return []admin.Finding{foundError(admin.Failure, admin.TopicConnection, s.down,
			"Check that the server runs, its listen_addresses, any firewall, "+
				"and the host, port and TLS options of the connection string. "+
				"Nothing else was checked there.")}
	}
	findings := f.judgeLogins(s)
	if s.version == "" {
		return findings
	}
	findings = slices.Concat(findings, f.judgeRole(s), f.judgeTransport(s), f.judgeVersion(s))
	if s.unread != nil {
		findings = append(findings, foundError(admin.Warning, admin.TopicConnection,
			fmt.Errorf("not all could be checked: %w", s.unread), "See the upstream's log."))
	}
	if s.settings == nil {
		return findings
	}
	findings = slices.Concat(findings, []admin.Finding{f.judgeWALLevel(s)}, judgeSlotLimits(s), []admin.Finding{
		passed(admin.TopicSynchronous, "synchronous_standby_names is '%s'", s.settings[synchronousNames]),
	})
	switch {
	case s.usage == nil:
		return append(findings, found(admin.Warning, admin.TopicSlots,
			"slots and walsenders were not checked, since that takes SQL",
			"Let the role log in to the connection string's dbname, or else to postgres."))
	case !chosen:
		return findings
	}
	return slices.Concat(findings, f.judgeCapacity(s), f.judgeSlots(s))
}

func (f *facts) judgeVersion(s server) (findings []admin.Finding) {
	const topic = admin.TopicVersion
	switch major := upstream.MajorVersion(s.version); {
	case major < oldestVersion:
		findings = append(findings, found(admin.Failure, topic,
			"PostgreSQL "+s.version+" is too old", fmt.Sprintf("Upgrade it to %d or later.", oldestVersion)))
	case major > newestVersion:
		findings = append(findings, found(admin.Warning, topic,
			"this walrelay was not tested with PostgreSQL "+s.version, "Upgrade walrelay."))
	default:
		findings = append(findings, passed(topic, "PostgreSQL %s is supported", s.version))
	}
	theirs := s.identity.SystemID
	if f.Status != nil && f.Status.Spool.SystemID != 0 && theirs != 0 && theirs != f.Status.Spool.SystemID {
		findings = append(findings, found(admin.Failure, admin.TopicConnection,
			fmt.Sprintf("it is another database system: its identifier is %d, the spool's is %d",
				theirs, f.Status.Spool.SystemID),
			"Point the relay at the right server. After pg_upgrade, start it on an empty data directory."))
	}
	return findings
}

func (f *facts) judgeWALLevel(s server) admin.Finding {
	const remedy = "On the upstream, run ALTER SYSTEM SET wal_level = logical, and restart it."
	switch level := s.settings[walLevel]; level {
	case "logical":
		return passed(admin.TopicWALLevel, "wal_level is logical")
	case "replica":
		if s.allowsDecoding() {
			return passed(admin.TopicWALLevel, "wal_level is replica, and a logical slot raises effective_wal_level")
		}
		return found(f.logicalLevel(), admin.TopicWALLevel,
			"wal_level is replica, which serves standbys and no subscribers", remedy)
	default:
		return found(admin.Failure, admin.TopicWALLevel,
			fmt.Sprintf("wal_level is %s, which allows no replication", level), remedy)
	}
}

func (s server) allowsDecoding() bool {
	return feedback.AllowsDecoding(upstream.MajorVersion(s.version), s.settings[walLevel])
}

func judgeSlotLimits(s server) (findings []admin.Finding) {
	if size := s.settings[keepSize]; size == "-1" {
		findings = append(findings, found(admin.Warning, admin.TopicKeepSize,
			"max_slot_wal_keep_size is unlimited, so a relay that is down or full can fill the upstream's disk",
			"Set it to what pg_wal can spare, as in ALTER SYSTEM SET max_slot_wal_keep_size = '50GB', and reload. "+
				"Past it the relay's slots are lost."))
	} else {
		findings = append(findings, passed(admin.TopicKeepSize, "max_slot_wal_keep_size is %s", size))
	}
	if timeout, known := s.settings[idleTimeout]; known && timeout != "0" {
		findings = append(findings, found(admin.Warning, admin.TopicIdleTimeout,
			fmt.Sprintf("idle_replication_slot_timeout is %s, "+
				"so a relay that is down or full for that long loses its slots", timeout),
			"Set it to 0, or well above the longest outage, and reload. "+
				"The subscribers of a lost feed need walrelay resync."))
	}
	return findings
}

// judgeCapacity says whether the upstream has enough free replication slots and walsenders for the relay.
func (f *facts) judgeCapacity(s server) []admin.Finding {
	physical, own := f.Config.Upstream.Physical, s.slots[f.Dialer.Name()]
	slots := capacity{
		topic: admin.TopicFreeSlots, limit: maxSlots, used: s.usage.Slots, spare: 1, things: "replication slots",
	}
	senders := capacity{
		topic: admin.TopicFreeSenders, limit: maxSenders, used: s.usage.Senders, spare: spareSenders,
		things: "walsenders",
	}
	if s.allowsDecoding() {
		slots.spare = 2 // One for a new subscriber's slot, and one for the copy that becomes a feed's slot.
	}
	// A mirror needs no WAL slot or walsender of its own, since it will take over the first relay's. An upstream that is
	// itself a relay serves both without taking any of the server's.
	if physical && !f.mirror() && !s.usage.Relayed {
		if own.Name == "" {
			slots.needed++
		}
		if !own.Active {
			senders.needed += 2 // One for the stream, and one to watch the settings.
		}
	}
	for name, slot := range s.slots {
		if f.Dialer.Owns(name) && slot.Database != "" && !slot.Active && !s.usage.Relayed {
			senders.needed++
		}
	}
	return []admin.Finding{slots.judge(s), senders.judge(s)}
}

// capacity is something that a server has a fixed number of.
type capacity struct {
	topic  admin.Topic
	things string
	limit  setting
	// needed is what the relay must have beyond used, and spare what should be free after that.
	used, needed, spare int
}

func (c capacity) judge(s server) admin.Finding {
	limit, _ := strconv.Atoi(s.settings[c.limit])
	free := max(limit-c.used, 0)
	text := fmt.Sprintf("%d of %d %s are free", free, limit, c.things)
	if free >= c.needed+c.spare {
		return passed(c.topic, "%s", text)
	}
	return found(failureIf(free < c.needed), c.topic,
		fmt.Sprintf("%s; the relay needs %d of those, and should have %d to spare", text, c.needed, c.spare),
		fmt.Sprintf("Raise %s to at least %d and restart the upstream, or free some.", c.limit, c.used+c.needed+c.spare))
}
