package problems

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// healthy returns the facts of a running relay with a feed, a slot and a standby, and without a problem.
func healthy() Facts {
	return Facts{Now: now, Retain: time.Hour, Status: &admin.Status{
		Upstream: admin.Upstream{State: "streaming", Since: now.Add(-time.Hour)}, Spool: admin.Spool{SystemID: 7},
		Feeds: []admin.Feed{{Name: "hub_f1", State: "streaming"}},
		Slots: []admin.Slot{{Name: "s", State: admin.Owned}},
		Standbys: []admin.Standby{
			{Address: "db2", Sync: "none", Slots: []admin.SyncedSlot{{Name: "hub_f1", State: "ready"}}},
		},
	}}
}

var refusal = &protocol.Error{Message: "message", Detail: "detail", Hint: "hint"}

func upstreamIs(state string, err *protocol.Error) func(*Facts) {
	return func(f *Facts) { f.Status.Upstream.State, f.Status.Upstream.Problem = state, err }
}

func feedIs(state string, err *protocol.Error) func(*Facts) {
	return func(f *Facts) { f.Status.Feeds[0].State, f.Status.Feeds[0].Problem = state, err }
}

func mirrorIs(m admin.Mirror) func(*Facts) { return func(f *Facts) { f.Status.Mirror = &m } }

func tunnelled(reason feedback.StayReason, active bool) func(*Facts) {
	return func(f *Facts) {
		f.Status.Slots[0] = admin.Slot{Name: "s", State: admin.Tunnelled, Active: active, OnUpstream: &admin.OnUpstream{
			Reason: string(reason), Cause: feedback.Stay{Reason: reason}.Cause(), RestartLSN: 1, HeldBytes: 120 << 20,
		}}
	}
}

func takingOver(original admin.OnUpstream) func(*Facts) {
	return func(f *Facts) { f.Status.Slots[0].State, f.Status.Slots[0].OnUpstream = admin.TakingOver, &original }
}

// standsIn gives two consumers of one name such a stand-in.
func standsIn(standIn admin.StandIn) func(*Facts) {
	consumer := admin.Consumer{ApplicationName: "s1", StandIn: &standIn}
	return func(f *Facts) { f.Status.Consumers = []admin.Consumer{consumer, consumer} }
}

func pausedWith(standIn *admin.StandIn) func(*Facts) {
	return func(f *Facts) {
		f.Status.Slots[0].Active, f.Status.Slots[0].Gate = true, &admin.Gate{State: "paused"}
		f.Status.Consumers = []admin.Consumer{{Slot: "s", StandIn: standIn}}
	}
}

func startingFor(age time.Duration) func(*Facts) {
	return func(f *Facts) {
		f.Status.Consumers = []admin.Consumer{{Slot: "s", Starting: true, Since: now.Add(-age)}}
	}
}

func found(topic admin.Topic, level admin.Level, age time.Duration) func(*Facts) {
	return func(f *Facts) {
		f.Inspection = Inspection{now.Add(-age), []admin.Finding{{Level: level, Topic: topic, Message: "m", Hint: "h"}}}
	}
}

// unchangedFor has the status stay as a change leaves it for some time, while that much WAL is written.
func unchangedFor(age time.Duration, wal protocol.LSN, change func(*admin.Status)) func(*Facts) {
	return func(f *Facts) {
		var standstills Standstills
		change(f.Status)
		standstills.Observe(now.Add(-age), f.Status)
		f.Status.Spool.EndLSN += wal
		f.Standstills = standstills.Observe(now, f.Status)
	}
}

func holdsXmin(s *admin.Status)  { s.Oldest.Xmin, s.Oldest.XminHolder = 700, "s" }
func guardHolds(s *admin.Status) { s.Guard = &admin.Guard{Holder: "db2", SafeLSN: 1, HeldBytes: 1} }
func copyWaits(s *admin.Status) {
	s.Standbys[0].Sync, s.Standbys[0].Slots[0].State = "pulled", "waiting"
}

// holding has consumers hold some of the 100 bytes of a spool that is at its limit.
func holding(bytes protocol.LSN) func(*Facts) {
	return func(f *Facts) {
		f.Status.Spool = admin.Spool{SystemID: 7, StartLSN: 100, EndLSN: 200, SizeBytes: 100, MaxSizeBytes: 100}
		f.Status.Oldest.LSN = 200 - bytes
	}
}

var judgements = []struct {
	what   string
	change func(*Facts)
	// want has the level and kind of each problem. text is a part of their causes, details and remedies.
	want, text string
}{
	{"all is well", func(*Facts) {}, "", ""},
	{"never reached", func(f *Facts) { f.Status.Spool.SystemID = 0 }, "failure not_serving", "never reached"},
	{"starting", upstreamIs("connecting", nil), "warning upstream_down", "still connecting"},
	{"down", upstreamIs("connecting", refusal), "failure upstream_down", "connecting: message; detail; hint"},
	{"halted", upstreamIs("halted", &protocol.Error{Message: "gap"}), "failure upstream_halted", "right server"},
	{"paused", upstreamIs("paused", refusal), "failure spool_full", "message"},
	{"a warning", func(f *Facts) { f.Status.Upstream.Warning = "beware" }, "warning upstream_warning", "beware"},
	{"an absent slot in ack_slots", func(f *Facts) {
		f.AbsentAckSlots, f.Status.Upstream.Warning = []protocol.SlotName{"x"}, AbsentAckSlot("x")
	}, "warning upstream_warning", `"x"`},

	{"an archive that is a second behind", func(f *Facts) {
		f.Status.Archive = &admin.Archive{BehindSince: f.Now.Add(-time.Second), Slots: []admin.ArchiveSlot{{Name: "a"}}}
	}, "", ""},
	{"an archive that is an hour behind", func(f *Facts) {
		f.Status.Archive = &admin.Archive{BehindSince: f.Now.Add(-time.Hour)}
	}, "warning archive_behind", "too slow"},
	{"a store that fails", func(f *Facts) {
		f.Status.Archive = &admin.Archive{BehindSince: f.Now.Add(-time.Hour), Problem: refusal}
	}, "failure archive_down", "message"},
	{"a damaged object", func(f *Facts) {
		f.Status.Archive = &admin.Archive{Damage: []admin.Damage{{StartLSN: 1, EndLSN: 2, InArchive: true}}}
	}, "failure archive_damaged", "from 0/1 to 0/2"},
	{"an archive with a hole", func(f *Facts) { f.Status.Archive = &admin.Archive{WholeFromLSN: 5} },
		"warning retain_given_up", "whole from 0/5"},
	{"an archive slot that cannot be made", func(f *Facts) {
		f.Status.Archive = &admin.Archive{Slots: []admin.ArchiveSlot{{Name: "hub_a1", Problem: refusal}}}
	}, "warning archive_slot", "hub_a1"},
	{"an archive slot that is lost", func(f *Facts) {
		f.Status.Archive = &admin.Archive{Slots: []admin.ArchiveSlot{{Name: "hub_a0", Lost: true}}}
	}, "failure archive_slot", "max_slot_wal_keep_size"},

	{"a ledger that cannot be written", func(f *Facts) { f.Status.Upstream.LedgerProblem = refusal },
		"warning ledger_stale", "on the upstream: message"},
	{"a recovered slot that is held", func(f *Facts) { f.Status.Slots[0].State = admin.Held },
		"failure slot_lost", "walrelay compare s shows what it lacks, and walrelay resync s"},
	{"a recovered slot without a feed", func(f *Facts) {
		f.Status.Slots[0].State, f.Status.Slots[0].Type, f.Status.Slots[0].Feed = admin.Recovering, "logical", ""
	}, "warning slot_recovering", "holds WAL for it"},

	{"a stand-in at work", standsIn(admin.StandIn{PID: 1, CatchingUp: true}), "", ""},
	{"no stand-in", standsIn(admin.StandIn{Problem: refusal}),
		"failure stand_in_down", `"s1", and cannot see it: message`},
	{"a stand-in without its slot", standsIn(admin.StandIn{PID: 1, Slot: "s", Problem: refusal}),
		"failure stand_in_down", `wait for the slot "s"`},
	{"a followed slot", takingOver(admin.OnUpstream{Reason: admin.OriginalFollowed, RestartLSN: 1}), "", ""},
	{"an awaited slot without a consumer", func(f *Facts) {
		f.Status.Slots[0].Type, f.WaitsFor.Slots = "physical", protocol.ParseStandbyNames("s")
	}, "warning slot_awaited", "synchronized_standby_slots"},
	{"a synchronous consumer that is away", func(f *Facts) {
		f.WaitsFor.Standbys, f.Consumers = protocol.ParseStandbyNames("app"), map[protocol.SlotName]string{"s": "app"}
	}, "warning slot_awaited", `wait for it as "app"`},
	{"a star, and a slot without a consumer", func(f *Facts) { f.WaitsFor.Standbys = protocol.ParseStandbyNames("*") },
		"", ""},
	{"a paused slot", pausedWith(nil), "", ""},
	{"a paused slot of a synchronous consumer", pausedWith(&admin.StandIn{PID: 1}), "warning slot_awaited", "is paused"},
	{"a stream that has just asked", startingFor(4 * time.Second), "", ""},
	{"a stream that does not begin", startingFor(5 * time.Second), "warning consumer_waiting", "pg_stat_activity"},
	{"unwatched settings", func(f *Facts) { f.Status.Upstream.Unwatched = refusal },
		"warning settings_unwatched", "message"},
	{"an unmoved feed", func(f *Facts) { f.Status.Feeds[0].Unmoved = refusal }, "warning feed_unmoved", "hub_f1"},

	{"damage", func(f *Facts) { f.Status.Spool.Damage = []admin.Damage{{StartLSN: 1, EndLSN: 2, Cause: "checksum"}} },
		"failure spool_damaged", "WAL is damaged from 0/1 to 0/2: checksum"},
	{"retain given up", func(f *Facts) { f.TrimmedUntil = now.Add(-time.Minute) }, "warning retain_given_up", "= 1h"},
	{"retain regained", func(f *Facts) { f.TrimmedUntil = now.Add(-time.Hour) }, "", ""},
	{"a failed feed", feedIs("failed", refusal), "failure feed_failed", "feed hub_f1 has failed: message"},
	{"a paused feed", feedIs("paused", nil), "failure spool_full", "spool.max_size"},
	{"slots that wait for a feed of their own", func(f *Facts) {
		f.Status.Feeds[0].Shares = []admin.Share{{Slots: []protocol.SlotName{"s"}, Problem: refusal}}
	}, "failure share_stuck", "can no longer serve the slots s"},
	{"a feed that is down", feedIs("connecting", refusal), "warning feed_down", "message"},
	{"a new feed", feedIs("connecting", nil), "", ""},
	{"a feed set aside", feedIs("set_aside", nil), "warning feed_set_aside", "feed drop hub_f1"},
	{"a feed's warning", func(f *Facts) { f.Status.Feeds[0].Warning = "beware" }, "warning feed_warning", "beware"},

	{"an evicted slot", func(f *Facts) { f.Status.Slots[0].State = admin.Invalidated }, "failure slot_lost", "fitted"},
	{"a diverged slot", func(f *Facts) { f.Status.Slots[0].State = admin.Forked }, "failure slot_lost", "diverged"},
	{"a hold", func(f *Facts) {
		f.Status.Slots[0].Gate = &admin.Gate{Hold: &admin.Hold{Ref: admin.Ref{XID: 7}, Cause: "a rule"}}
	}, "warning slot_held", "held before transaction 7: a rule"},
	{"a delay", func(f *Facts) { f.Status.Slots[0].Gate = &admin.Gate{State: "delayed"} }, "", ""},
	{"resends", func(f *Facts) { f.Status.Slots[0].Resent = &admin.Resent{Ref: admin.Ref{XID: 7}, Times: 3} },
		"warning consumer_failing", "resent 3 times"},
	{"an unfinished resync", func(f *Facts) { f.Status.Slots[0].Resyncing = true }, "failure slot_lost", "resync"},
	{"a refused resync", func(f *Facts) { f.Status.Slots[0].ResyncProblem = &protocol.Error{Message: "no login"} },
		"failure resync_failed", "has not been resynced: no login"},
	{"a missing slot", func(f *Facts) { f.MissingSlots = []MissingSlot{{Name: "x", Consumer: "app"}} },
		"warning slot_missing", "from app"},
	{"a dropped slot", func(f *Facts) {
		f.MissingSlots, f.Status.DroppedSlots = []MissingSlot{{Name: "x"}}, []admin.Slot{{Name: "x"}}
	}, "warning slot_missing", "slot restore x"},

	{"an obstacle", tunnelled(feedback.StayNoLogin, true), "warning slot_on_upstream", "pg_hba.conf"},
	{"another plugin, streaming", tunnelled(feedback.StayOtherPlugin, true), "", ""},
	{"another plugin, stopped", tunnelled(feedback.StayOtherPlugin, false), "warning slot_on_upstream", "holds 120 MB"},
	{"not streamed", tunnelled(feedback.StayNotStreamed, false), "warning slot_on_upstream", "slot adopt s"},
	{"streaming directly", func(f *Facts) {
		tunnelled(feedback.StayNotStreamed, false)(f)
		f.Status.Slots[0].OnUpstream.Direct = true
	}, "", ""},
	{"invalidated on the upstream", func(f *Facts) {
		tunnelled(feedback.StayOtherPlugin, false)(f)
		f.Status.Slots[0].OnUpstream.Invalidated = true
	}, "failure slot_lost", "the upstream has invalidated it"},
	{"a takeover under way", takingOver(admin.OnUpstream{Reason: admin.OriginalNeeded}), "", ""},
	{"an original that is needed", takingOver(admin.OnUpstream{Reason: admin.OriginalNeeded, RestartLSN: 1}),
		"warning slot_on_upstream", "Do not drop"},
	{"an original that stays", takingOver(admin.OnUpstream{Reason: admin.OriginalKept, Cause: "it has moved"}),
		"warning slot_on_upstream", "it has moved"},

	{"WAL far behind", func(f *Facts) { f.Status.Spool.EndLSN, f.Status.Upstream.EndLSN = 1, 2<<30 },
		"warning behind_upstream", "2048 MB"},
	{"a feed far behind", func(f *Facts) { f.Status.Spool.EndLSN, f.Status.Feeds[0].EndLSN = 2<<30, 1 },
		"warning behind_upstream", "feed hub_f1"},
	{"a spool that is full of retained WAL", holding(49), "", ""},
	{"a spool that consumers fill", holding(52), "warning spool_filling", "of 100 bytes"},
	{"a parked feed", feedIs("parked", refusal), "", ""},
	{"a parked slot", func(f *Facts) {
		f.Status.Upstream.EndLSN, f.Status.Slots[0].Parked = 3<<20, &admin.Parked{UpstreamSlot: "hub_p1", FromLSN: 1 << 20}
	}, "warning slot_parked", "on the slot hub_p1; That is at least 2048 kB"},
	{"a parked slot that the upstream gave up", func(f *Facts) { f.Status.Slots[0].Parked = &admin.Parked{FromLSN: 1} },
		"failure slot_lost", "drain the spool up to 0/1"},
	{"a laggard that cannot be parked", func(f *Facts) { f.Status.Slots[0].Obstacle = refusal },
		"failure cannot_park", "every physical consumer has to wait once it has filled the spool: message"},
	{"29 minutes idle", func(f *Facts) { f.Status.Slots[0].InactiveSince = now.Add(-29 * time.Minute) }, "", ""},
	{"30 minutes idle", func(f *Facts) { f.Status.Slots[0].InactiveSince = now.Add(-30 * time.Minute) },
		"warning slot_inactive", "since 2029-12-31 23:30"},
	{"a slow consumer", func(f *Facts) { f.Status.Slots[0].Active, f.Status.Slots[0].LagBytes = true, 2<<30 },
		"warning slot_lagging", "2048 MB"},
	{"a late consumer", func(f *Facts) {
		f.Status.Slots[0].Active, f.Status.Slots[0].Lag = true, admin.Duration(time.Hour)
	}, "warning slot_lagging", ""},
	{"a stuck xmin", unchangedFor(time.Hour, 1<<30, holdsXmin), "warning xmin_stuck", "s has held the same xmin"},
	{"a young xmin", unchangedFor(time.Minute, 1<<30, holdsXmin), "", ""},
	{"an xmin on an idle primary", unchangedFor(time.Hour, 100, holdsXmin), "", ""},

	{"a guard that has just stopped", unchangedFor(time.Minute, 0, guardHolds), "", ""},
	{"a guard that stands still", unchangedFor(time.Hour, 0, guardHolds), "warning guard_stuck", "slot db2"},
	{"a new copy", unchangedFor(time.Minute, 0, copyWaits), "", ""},
	{"a copy that keeps waiting", unchangedFor(time.Hour, 0, copyWaits), "warning standby_not_ready", "is waiting"},
	{"a stuck guard", func(f *Facts) { f.Status.Guard = &admin.Guard{Problem: "stuck"} }, "warning guard_stuck", "stuck"},
	{"a standby's problem", func(f *Facts) { f.Status.Standbys[0].Problem = "down" }, "warning standby_not_ready", "down"},
	{"nothing copies", func(f *Facts) { f.Status.Standbys[0].Slots[0].State = "blocked" },
		"warning feed_not_copied", "feed hub_f1 to db2"},
	{"a blocked copy", func(f *Facts) {
		f.Status.Standbys[0].Sync, f.Status.Standbys[0].Slots[0].State = "pulled", "blocked"
	}, "warning standby_not_ready", "blocked"},
	{"an absent mirror", mirrorIs(admin.Mirror{Role: "first", Peer: "second"}), "failure mirror_down", "second"},
	{"a mirror that has not returned", mirrorIs(admin.Mirror{Role: "first", Peer: "second", Unbacked: true}),
		"failure mirror_down", "only here"},
	{"a mirror that is returning", mirrorIs(admin.Mirror{Role: "first", Peer: "second", Unbacked: true, Connected: true}),
		"warning mirror_unsafe", "caught up"},
	{"an absent mirror that is not named", mirrorIs(admin.Mirror{Role: "first", Away: []protocol.SlotName{"third"}}),
		"warning mirror_down", "third"},
	{"a promoted mirror", mirrorIs(admin.Mirror{Role: "first", Generation: 1}), "", ""},
	{"a new mirror", mirrorIs(admin.Mirror{Role: "mirror", Connected: true}), "warning mirror_unsafe", "caught up"},
	{"a replaced relay", mirrorIs(admin.Mirror{Role: "first", Refusing: true}), "failure not_serving", "replaced"},

	{"a predecessor's rule", func(f *Facts) {
		f.Status.Slots = append(f.Status.Slots, admin.Slot{Name: "late", Active: true})
		f.MissingRules = map[protocol.SlotName]feedback.Rule{"late": {Name: "la*"}, "dropped": {Name: "d*"}}
	}, "warning rule_missing", `"la*"`},
	{"a refused reload", func(f *Facts) { f.Status.Settings.Problem = refusal }, "warning reload_refused", "message"},
	{"a change that waits", func(f *Facts) { f.Status.Settings.PendingRestart = []string{"listen"} },
		"warning restart_pending", "listen"},
	{"31 days left", func(f *Facts) { f.Status.Settings.CertificateExpires = now.AddDate(0, 0, 31) }, "", ""},
	{"29 days left", func(f *Facts) { f.Status.Settings.CertificateExpires = now.AddDate(0, 0, 29) },
		"warning certificate_expiring", "2030-01-30"},
	{"expired", func(f *Facts) { f.Status.Settings.CertificateExpires = now }, "failure certificate_expiring", ""},
	{"a private file", func(f *Facts) { f.PasswordFiles = []PasswordFile{{"/users", 0o640}} }, "", ""},
	{"a public file, while stopped", func(f *Facts) { f.Status, f.PasswordFiles = nil, []PasswordFile{{"/users", 0o644}} },
		"warning passwords_exposed", "0644"},
	{"failures first", func(f *Facts) { f.StaleRoles, f.Status.Upstream.Warning = []string{"app"}, "beware" },
		"failure stale_verifier, warning upstream_warning", `"app"`},

	{"a test that passed", found(admin.TopicRole, admin.Passed, 0), "", ""},
	{"a finding", found(admin.TopicRole, admin.Warning, 2*time.Hour), "warning setup_role", "m; ; h"},
	{"a failed login", found(admin.TopicConnection, admin.Failure, 0), "failure setup_connection", ""},
	{"one from before the last connection", found(admin.TopicConnection, admin.Failure, 2*time.Hour), "", ""},
}

func TestJudge(t *testing.T) {
	for _, c := range judgements {
		f := healthy()
		c.change(&f)
		var kinds, texts []string
		list := Judge(f)
		for _, p := range list {
			kinds, texts = append(kinds, string(p.Level)+" "+string(p.Kind)), append(texts, p.Cause+"; "+p.Detail+"; "+p.Remedy)
			if p.Subject == "" || p.Cause == "" || p.Remedy == "" {
				t.Errorf("%s: a problem needs a subject, a cause and a remedy: %+v", c.what, p)
			}
		}
		got, text := strings.Join(kinds, ", "), strings.Join(texts, "\n")
		if got != c.want || !strings.Contains(text, c.text) {
			t.Errorf("%s: got %q, want %q with %q:\n%s", c.what, got, c.want, c.text, text)
		}
		report := Report(Inspection{}, list)
		if len(report.Findings) != len(list) || report.OK == strings.Contains(got, "failure") {
			t.Errorf("%s: the report is %+v", c.what, report)
		}
	}
}

// constants returns the values of the constants of a type in one of the project's files.
func constants(t *testing.T, path, typeName string) (values []string) {
	for _, match := range regexp.MustCompile(typeName+` = "(\w+)"`).FindAllStringSubmatch(readFile(t, path), -1) {
		values = append(values, match[1])
	}
	if len(values) == 0 {
		t.Fatalf("%s has no %s", path, typeName)
	}
	return values
}

func readFile(t *testing.T, path string) string {
	content, err := os.ReadFile("../../../../" + path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func TestEveryKindIsTestedAndDocumented(t *testing.T) {
	var tested string
	for _, c := range judgements {
		tested += c.want + ","
	}
	for _, kind := range constants(t, "proxy/admin/problem.go", "ProblemKind") {
		if !strings.Contains(tested, " "+kind+",") || !strings.Contains(readFile(t, "docs/problems.md"), "`"+kind+"`") {
			t.Errorf("%s needs a row in judgements, and one in docs/problems.md", kind)
		}
	}
}

func TestEveryReasonToStayIsWordedAndDocumented(t *testing.T) {
	for _, reason := range constants(t, "feedback/stay.go", "StayReason") {
		documented := strings.Contains(readFile(t, "docs/logical.md"), "`"+reason+"`")
		if (feedback.Stay{Reason: feedback.StayReason(reason)}).Cause() == reason || !documented {
			t.Errorf("%s needs a row in stayCauses, and one in docs/logical.md", reason)
		}
	}
}

func TestAServersTextIsCutAndMadeValid(t *testing.T) {
	f := healthy()
	f.Status.Upstream.Warning = "\xff" + strings.Repeat("x", 1<<20)
	if cause := Judge(f)[0].Cause; len(cause) > maxTextLength+10 || !strings.HasPrefix(cause, "\uFFFDx") {
		t.Errorf("the cause has %d bytes, and begins with %.10q", len(cause), cause)
	}
}

func TestAValueThatMovesOrGoesAwayBeginsAnew(t *testing.T) {
	var standstills Standstills
	for i, step := range []struct {
		xmin uint32
		// since is the step at which the value began, or -1 for none.
		since int
	}{{700, 0}, {700, 0}, {701, 2}, {701, 2}, {0, -1}, {701, 5}} {
		at := func(step int) time.Time { return now.Add(time.Duration(step) * time.Minute) }
		still, known := standstills.Observe(at(i), &admin.Status{Oldest: admin.Oldest{Xmin: step.xmin}})[watchedXmin]
		if known != (step.since >= 0) || known && !still.Since.Equal(at(step.since)) {
			t.Errorf("step %d: got %+v, %t", i, still, known)
		}
	}
}
