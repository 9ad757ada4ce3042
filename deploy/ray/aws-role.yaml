# The head's IAM role, as a CloudFormation template; aws.yaml has the command that creates it.
# Ray's default role may not read the parameters that name the workers' images.
AWSTemplateFormatVersion: "2010-09-09"
Description: Lets the head of a Triptych cluster start and end its workers.
Resources:
  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: ["arn:aws:iam::aws:policy/AmazonEC2FullAccess"]  # As in Ray's default role.
      Policies:
        - PolicyName: read-public-parameters
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: "ssm:GetParameters"
                Resource: "arn:aws:ssm:*:*:parameter/aws/service/*"
  Profile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: triptych-head
      Roles: [{Ref: Role}]
