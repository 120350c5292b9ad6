package sinkurl

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
)

// TLS reads tls, tls_ca_file, tls_cert_file, tls_key_file and tls_server_name.
// It returns nil unless one of them or the scheme (implied) asks for TLS. The
// client's certificate is read again at each handshake, so it can be renewed
// under a running relay.
func (u *URL) TLS(implied bool) *tls.Config {
	caFile, certFile, keyFile := u.String("tls_ca_file"), u.String("tls_cert_file"), u.String("tls_key_file")
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: u.String("tls_server_name")}
	implied = implied || caFile+certFile+keyFile+config.ServerName != ""
	if !u.Bool("tls", implied) {
		if implied {
			u.Fail("tls", "is false, but the scheme or a tls_ parameter asks for TLS")
		}
		return nil
	}
	if caFile != "" {
		config.RootCAs = x509.NewCertPool()
		if pem, err := os.ReadFile(caFile); err != nil {
			u.Fail("tls_ca_file", "cannot be read: "+withoutPath(err))
		} else if !config.RootCAs.AppendCertsFromPEM(pem) {
			u.Fail("tls_ca_file", "holds no PEM certificate")
		}
	}
	switch {
	case certFile == "" && keyFile == "":
	case certFile == "":
		u.Fail("tls_key_file", "needs tls_cert_file")
	case keyFile == "":
		u.Fail("tls_cert_file", "needs tls_key_file")
	default:
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			cert, err := tls.LoadX509KeyPair(certFile, keyFile)
			if err != nil {
				return nil, fmt.Errorf("load tls_cert_file and tls_key_file: %s", withoutPath(err))
			}
			return &cert, nil
		}
		if _, err := config.GetClientCertificate(nil); err != nil {
			u.Fail("tls_cert_file", "is unusable: "+err.Error())
		}
	}
	return config
}

// withoutPath drops the path from a file error, since people paste a key where
// its file's name belongs.
func withoutPath(err error) string {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err.Error()
	}
	return err.Error()
}
