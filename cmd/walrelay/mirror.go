package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// After a promotion, the command asks the mirror every promotionPoll whether it serves yet. It gives up after
// promotionTimeout.
const promotionPoll, promotionTimeout = 20 * time.Millisecond, time.Minute

func (a *app) mirrorCommand() *cobra.Command {
	var force bool
	promote := &cobra.Command{
		Use: "promote", Short: "Have this mirror take the place of the first relay, which must be down", Args: noArgs,
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, _ []string) error {
			if _, err := relay.PromoteMirror(command.Context(), force); err != nil {
				return err
			}
			for deadline := time.Now().Add(promotionTimeout); ; pause(command.Context(), promotionPoll) {
				status, err := askStatus(command.Context(), relay)
				tried := status.Upstream.State != "connecting" || status.Upstream.Problem != nil
				if err == nil && status.Mirror != nil && status.Mirror.Role == "first" && tried {
					if status.Mirror.Problem != "" {
						command.PrintErrln("note:", harmless(status.Mirror.Problem))
					}
					text := fmt.Sprintf("promoted; it now serves as the relay %s\n", status.Name)
					return show(a, command, *status.Mirror, text)
				}
				if time.Now().After(deadline) || command.Context().Err() != nil {
					return errors.New("the mirror has not begun to serve; see its log")
				}
			}
		}),
	}
	promote.Flags().BoolVar(&force, "force", false, "even if the first relay answers, or the mirror has never caught up")
	return group("mirror", "Promote a mirror relay", a.audited(promote))
}

func mirrorText(m admin.Mirror) string {
	link := "connected"
	if !m.Connected {
		link = "not connected"
	}
	switch {
	case m.Role == "first" && m.Peer == "":
		return fmt.Sprintf("generation %d; acknowledgements wait for no mirror", m.Generation)
	case m.Unbacked:
		return fmt.Sprintf("generation %d; acknowledgements will wait for %s once it has caught up; it is %s",
			m.Generation, m.Peer, link)
	case m.Role == "first" && m.Automatic:
		return fmt.Sprintf("generation %d; acknowledgements wait for %s, which is %s and may take over by itself",
			m.Generation, m.Peer, link)
	case m.Automatic:
		return fmt.Sprintf("this is a mirror of %s, %s; it takes over by itself after %s",
			m.Peer, link, time.Duration(m.PromoteAfter))
	case m.Role == "first":
		return fmt.Sprintf("generation %d; acknowledgements wait for %s, which is %s", m.Generation, m.Peer, link)
	case m.Complete:
		return fmt.Sprintf("this is a mirror of %s, %s; it can be promoted", m.Peer, link)
	}
	return fmt.Sprintf("this is a mirror of %s, %s; it has not caught up yet", cmp.Or(m.Peer, "a relay"), link)
}
