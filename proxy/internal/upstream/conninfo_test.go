package upstream

import (
	"strings"
	"testing"
)

func TestRefusedConnectionStringsKeepTheirSecrets(t *testing.T) {
	for conninfo, cause := range map[string]string{
		"host=db password=hunter2 port=x":             "port",
		"host=db password='hunter2":                   "unterminated",
		"host=db password=my hunter2":                 "keyword/value",
		"host=db password=my hunter2=x":               "connection option",
		"postgresql://u:hunter2%zz@db/":               "URL",
		"postgresql://u:hunter2/x@db/":                "",
		"host=db password=hunter2 sslmod=require":     "sslmod",
		"host=db password=hunter2 gssencmode=require": "not supported",
		"host=db password=hunter2 sslcrl=revoked.pem": "not supported",
		"host=db password=hunter2 hostaddr=name":      "numeric",
	} {
		_, err := NewDialer(conninfo, "walrelay")
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", conninfo, err)
		}
	}
}

func TestClientsInheritNoCredentials(t *testing.T) {
	relay, err := NewDialer("host=db user=relay password=secret options='-c role=admin'", "walrelay")
	if err != nil {
		t.Fatal(err)
	}
	client := relay.As("client", "").config()
	if client.User != "client" || client.Password != "" || len(client.RuntimeParams) != 0 || client.SSLCertMode != "disable" {
		t.Errorf("got %+v", client)
	}
	if relay.Password() != "secret" || relay.config().RuntimeParams["options"] == "" {
		t.Error("the relay's own settings changed")
	}
}
