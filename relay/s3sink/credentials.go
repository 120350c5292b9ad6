package s3sink

import (
	"errors"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

func newCredentials(config *Config) (*credentials.Credentials, error) {
	given := !config.AccessKey.IsZero()
	switch {
	case given == config.SecretKey.IsZero(), !given && !config.SessionToken.IsZero():
		return nil, errors.New("access_key and secret_key go together, and session_token needs both")
	case given && config.IAM:
		return nil, errors.New("iam and access_key are both given: keep one")
	case given:
		return credentials.New(keys{config}), nil
	case config.IAM:
		return credentials.NewIAM(""), nil
	}
	return credentials.NewChainCredentials([]credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}}), nil
}

// keys provides the configured keys. They always count as expired, so that a
// rotated file takes effect at once.
type keys struct{ config *Config }

func (keys) IsExpired() bool { return true }

func (k keys) RetrieveWithCredContext(*credentials.CredContext) (credentials.Value, error) {
	return k.Retrieve()
}

func (k keys) Retrieve() (credentials.Value, error) {
	id, errID := k.config.AccessKey.Reveal()
	secret, errSecret := k.config.SecretKey.Reveal()
	token, errToken := k.config.SessionToken.Reveal()
	value := credentials.Value{AccessKeyID: id, SecretAccessKey: secret, SessionToken: token, SignerType: credentials.SignatureV4}
	return value, errors.Join(errID, errSecret, errToken)
}
