package share

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// restartInterval is how often an admission looks whether its feed streams again.
const restartInterval = 10 * time.Millisecond

// admission is a feed's taking in of further keys.
type admission struct {
	inventory *feedback.Inventory
	major     int
	// hosts are the feed's open shares, and guests those of other feeds that it can serve beside them.
	hosts, guests []*feeds.Share
	union         feedback.Asking
}

// admit opens a share on a feed for each of some others that it can serve exactly, and hands their slots over.
func (g *gatherer) admit(ctx context.Context, host *feeds.Feed, guests []*feeds.Share) error {
	defer clear(g.known)
	if err := g.Slots.AwaitMirror(ctx); err != nil {
		g.refuse(host, feedback.ApartBehind.Because("%v", err), guests...)
		return err
	}
	a, err := g.plan(ctx, host, guests)
	if err != nil {
		g.refuse(host, feedback.ApartNoEvidence.Because("the upstream's catalog cannot be read: %v", err), guests...)
	}
	if err != nil || len(a.guests) == 0 {
		return err
	}
	// A share's basis must have no commit that lies after its beginning.
	if !host.Reaches(ctx, a.inventory.Position, levelPatience) {
		return nil
	}
	if opened, err := g.open(host, a); !opened {
		return err
	}
	waiting, cancel := context.WithTimeout(ctx, levelPatience)
	defer cancel()
	for more := true; more && !host.Cover().Verified; {
		more = notify.Pause(waiting, restartInterval, nil)
	}
	for _, guest := range a.guests {
		if twin := twinOn(host, guest); twin != nil {
			g.opened[twin.Ref()], g.found[guest.Ref()] = time.Now(), handed
			err = errors.Join(err, g.handOver(ctx, guest, twin))
		}
	}
	return err
}

func (g *gatherer) refuse(host *feeds.Feed, why feedback.Apart, guests ...*feeds.Share) {
	for _, guest := range guests {
		pair := pairing{guest: guest.Ref(), host: host.ID}
		g.refused[pair] = refusal{Refusal: g.refused[pair].Again(why, time.Now()), seen: true}
		g.keepApart(guest, why)
	}
}

// plan reads the catalog, and finds out which of some shares a feed can serve beside its own.
func (g *gatherer) plan(ctx context.Context, host *feeds.Feed, guests []*feeds.Share) (admission, error) {
	conn, err := g.Control.Logical(ctx, host.Key())
	if err != nil {
		return admission{}, err
	}
	defer conn.Close()
	a, unfit := admission{hosts: host.OpenShares(), major: conn.MajorVersion()}, g.Streams.Unfit(conn.Conn)
	if !unfit.Set() {
		a.inventory, unfit, err = g.takeInventory(conn.Conn, slices.Concat(a.hosts, guests))
	}
	if unfit.Set() {
		g.refuse(host, unfit, guests...)
	}
	if unfit.Set() || err != nil {
		return a, err
	}
	keys := askings(a.hosts)
	for _, guest := range guests {
		if slices.ContainsFunc(a.guests, func(other *feeds.Share) bool { return other.Key().Equal(guest.Key()) }) {
			continue // It follows when that share is there.
		}
		union, apart := a.inventory.Combine(append(slices.Clip(keys), guest.Key().Asking()))
		if len(keys) == protocol.MaxSeats || len(host.Shares())+len(a.guests) >= catalog.MaxShares {
			apart = feedback.ApartLimit.Because("the feed %q has its limit of keys", host.Slot)
		}
		if apart.Set() {
			g.refuse(host, apart, guest)
			continue
		}
		if err := g.Streams.Survey(ctx, guest.Feed, conn.Conn); err != nil {
			return a, err
		}
		a.guests, a.union, keys = append(a.guests, guest), union, append(keys, guest.Key().Asking())
	}
	if len(a.guests) == 0 {
		return a, nil
	}
	return a, conn.FlushUpTo(a.inventory.Position)
}

func askings(shares []*feeds.Share) (keys []feedback.Asking) {
	for _, share := range shares {
		keys = append(keys, share.Key().Asking())
	}
	return keys
}

// takeInventory returns one on which some shares of a database can be based, or says why there is none.
func (g *gatherer) takeInventory(
	conn *upstream.Conn, shares []*feeds.Share,
) (inv *feedback.Inventory, unfit feedback.Apart, err error) {
	first, wanted := shares[0].Key(), upstream.Wanted{ByTrigger: !g.Physical}
	for _, key := range askings(shares) {
		wanted.Publications = append(wanted.Publications, key.Publications...)
		wanted.Types = wanted.Types || len(protocol.OtherText(first.Settings, key.Settings)) > 0
	}
	inv, err = conn.Inventory(wanted)
	if err != nil || g.Physical {
		return inv, unfit, err
	}
	if inv.Trigger == "" {
		return inv, feedback.ApartNoEvidence.Because("the relay takes no WAL, and the database lacks the event trigger " +
			"that walrelay check --trigger-sql prints"), nil
	}
	if quiet := g.quiet[first.Database]; quiet.Since == 0 || quiet.Commands != inv.Commands {
		g.quiet[first.Database], err = conn.MarkQuiet(inv.Commands)
		if err == nil {
			inv, err = conn.Inventory(wanted)
		}
	}
	if err == nil && !g.quiet[first.Database].Holds(inv) {
		unfit = feedback.ApartBehind.Because("a transaction that may span a change of publications is still running")
	}
	return inv, unfit, err
}

// open has a feed reconnect with the further keys, and reports whether it has. It does nothing if the feed has changed
// since the plan was made, or would have to begin a large transaction anew.
func (g *gatherer) open(host *feeds.Feed, a admission) (opened bool, err error) {
	unlock := host.TryLock()
	if unlock == nil {
		return false, nil
	}
	defer unlock()
	unchanged := func() bool {
		_, end := host.Range()
		same := func(a, b *feeds.Share) bool { return a.Ref() == b.Ref() }
		return end >= a.inventory.Position && slices.EqualFunc(host.OpenShares(), a.hosts, same) &&
			!host.Record().Sharing.Past(end)
	}
	if !host.Cover().Verified || !unchanged() || host.Log().Staged() > 0 {
		return false, nil
	}
	err = g.Streams.Between(host, func() error {
		opened = unchanged()
		if !opened {
			return nil
		}
		_, end := host.Range()
		return host.Store(func(r *catalog.Feed) { a.apply(r, end) })
	})
	if opened && err == nil {
		g.Log.Info("a feed takes in the keys of other feeds", host.Field(), zap.Int("keys", len(a.hosts)+len(a.guests)),
			zap.Strings("publications", a.union.Publications))
	}
	return opened && err == nil, err
}

// apply opens the guests' shares in the record of a feed whose log ends at a position.
func (a admission) apply(r *catalog.Feed, end protocol.LSN) {
	for _, guest := range a.guests {
		r.Census = r.Census.Adopt(guest.Record().Census, guest.Key().Publications)
	}
	r.EditShares(func(sharing *catalog.Sharing) {
		sharing.SendsEmpty = a.major < 15
		for _, guest := range a.guests {
			sharing.Add(guest.Key(), end, a.inventory.ByTrigger)
		}
		for i, share := range sharing.Shares {
			if share.Open() && share.Basis == nil {
				sharing.Shares[i].Basis = &feedback.Basis{
					Since: end, Snapshot: a.inventory.Snapshot, Digest: a.inventory.Digest(share.Key.Publications),
					Commands: a.inventory.Commands,
				}
			}
		}
	})
	r.Key.Settings = a.union.Settings
}
